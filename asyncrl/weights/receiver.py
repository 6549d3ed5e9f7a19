"""A replica's side: fetch a version in the background, and stage it whole in shared memory."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import xxhash

from asyncrl.errors import RunError
from asyncrl.models.architecture import Architecture
from asyncrl.models.folder import first_misfit
from asyncrl.weights.followers import Followers
from asyncrl.wire.messages import Bucket, FetchBucket, Serve
from asyncrl.wire.sockets import Connection

BUCKET_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Staged:
    version: int
    folder: Path
    fetch_s: float


class WeightReceiver:
    """Stages one version at a time, so shared memory holds at most one copy of the model."""

    def __init__(
        self,
        folder: Path,
        key: bytes,
        model: Architecture,
        on_progress: Callable[[], None],
        followers: Followers | None = None,
    ) -> None:
        self._followers = followers
        self._folder = folder
        self._key = key
        self._model = model
        self._on_progress = on_progress
        self._wanted: Serve | None = None
        self._fetching: Future[Staged | None] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-receiver")

    @property
    def is_fetching(self) -> bool:
        return self._fetching is not None

    def want(self, order: Serve) -> None:
        """Replaces any earlier order that has not been started on."""
        self._wanted = order

    def poll(self) -> Staged | None:
        """A whole, checked version, if one is there. Its files last until the next call."""
        if self._fetching is not None and self._fetching.done():
            staged, self._fetching = self._fetching.result(), None
            if staged is not None:
                return staged
        if self._fetching is None and self._wanted is not None:
            self._fetching = self._thread.submit(self._fetch_everywhere, self._wanted)
            self._wanted = None
        return None

    def _fetch_everywhere(self, order: Serve) -> Staged | None:
        if self._followers is None:
            return self.fetch(order)
        self._followers.order(order)
        staged = self.fetch(order)
        return staged if self._followers.have_staged() else None

    def fetch(self, order: Serve) -> Staged | None:
        """None if the learner has moved on, in which case a newer order follows."""
        began = time.monotonic()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for stage, address in enumerate(order.sources):
            connection = Connection(address, self._key)
            try:
                if not self._fetch_stage(connection, order.version, stage):
                    return None
            finally:
                connection.close(flush=False)
        # SGLang accepts missing and unknown names without a word, so they are checked here.
        if misfit := first_misfit(self._folder, self._model):
            raise RunError(f"Version {order.version} is not the whole model: {misfit}.")
        return Staged(order.version, self._folder, time.monotonic() - began)

    def _fetch_stage(self, connection: Connection, version: int, stage: int) -> bool:
        index, count = 0, 1
        while index < count:
            connection.send(FetchBucket(version, index))
            reply = connection.receive_one(BUCKET_TIMEOUT_S)
            if reply is None:
                raise TimeoutError(f"learner stage {stage} did not send version {version}")
            header, content = reply
            if not isinstance(header, Bucket):
                return False
            intact = xxhash.xxh3_128_hexdigest(content) == header.checksum
            if not intact or (header.version, header.index) != (version, index):
                raise OSError(f"bucket {index} of version {version} arrived damaged")
            (self._folder / f"stage{stage}-{index}.safetensors").write_bytes(content)
            self._on_progress()
            index, count = index + 1, header.count
        return True
