"""A replica fetches each version in the background, stages it in shared memory, and relays it.

A staged file never changes. So replicas on one host share it by hard links, with no locks, and it
outlives the replica that fetched it.
"""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from asyncrl.models.architecture import Architecture
from asyncrl.weights.bucket_server import BucketServer, StoredBucket
from asyncrl.weights.buckets import checksum_of
from asyncrl.weights.collective_receiver import StagedVersion
from asyncrl.weights.delta import apply_delta
from asyncrl.weights.followers import Followers
from asyncrl.weights.names import check_names
from asyncrl.weights.upstream import FetchedBucket, Upstream
from asyncrl.wire import messages as m

RETRY_S = 1.0  # another order usually comes long before


@dataclass(frozen=True)
class ReceiverLocation:
    """This record says in which folder a receiver stages weights, and where others reach it."""

    folder: Path
    ip: str
    host: str


class WeightReceiver:
    """A weight receiver stages the versions that its replica is told to serve, one at a time."""

    def __init__(
        self,
        location: ReceiverLocation,
        key: bytes,
        model: Architecture,
        on_progress: Callable[[], None],
        followers: Followers | None = None,
    ) -> None:
        location.folder.mkdir(exist_ok=True)
        self._location, self._followers, self._on_progress = location, followers, on_progress
        self._model = model
        self._order = self._begun = m.Serve(-1, [])  # the latest order, and the last begun
        self._gave_up = False  # on the order that was last begun
        self._retry_at = 0.0
        self._stored: dict[tuple[int, int], StoredBucket] = {}  # by stage and index
        self._fetching: Future[StagedVersion | None] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-receiver")
        self._upstream = Upstream(key, lambda: self._order)
        self.server = BucketServer(key, location.ip, self._find, location.host)
        self.relay = self.server.address

    @property
    def is_fetching(self) -> bool:
        return self._fetching is not None

    def want(self, order: m.Serve) -> None:
        """Replace any earlier order. An order for the same version changes only the relays."""
        self._order = order

    def poll(self) -> StagedVersion | None:
        """Return a whole, checked version if one is staged. Its files last until the next call."""
        if self._fetching is not None and self._fetching.done():
            staged, self._fetching = self._fetching.result(), None
            self._gave_up, self._retry_at = staged is None, time.monotonic() + RETRY_S
            if staged is not None:
                return staged
        order = self._order
        may_retry = order is not self._begun or time.monotonic() > self._retry_at
        is_due = order.version != self._begun.version or (self._gave_up and may_retry)
        if self._fetching is None and is_due:
            self._begun, self._gave_up = order, False
            self._fetching = self._thread.submit(self._fetch_everywhere, order)
        return None

    def fetch(self, order: m.Serve) -> StagedVersion | None:
        """Stage a version on the caller's thread. Return None if the learner has moved on."""
        self._order = order
        return self._stage(order)

    def close(self) -> None:
        self.server.close()
        self._thread.submit(self._upstream.close).result()

    def _fetch_everywhere(self, order: m.Serve) -> StagedVersion | None:
        if self._followers is None:
            return self._stage(order)
        self._followers.order(m.Serve(order.version, order.sources, [self.relay]))
        staged = self._stage(order)
        return staged if self._followers.have_staged() else None

    def _stage(self, order: m.Serve) -> StagedVersion | None:
        began = time.monotonic()
        self._upstream.begin(order)
        for stage in range(len(order.sources)):
            index, count = 0, 1
            while index < count:
                stored = self._stage_bucket(order, stage, index)
                if stored is None:
                    # This is set at once, since the replica's other nodes wait for the bucket.
                    self._gave_up = True
                    return None
                self._on_progress()
                index, count = index + 1, stored.count
        check_names(order.version, self._staged_tensors(), self._model)
        return StagedVersion(order.version, self._location.folder, time.monotonic() - began)

    def _stage_bucket(self, order: m.Serve, stage: int, index: int) -> StoredBucket | None:
        old = self._stored.get((stage, index))
        if old is not None and old.version == order.version:
            return old
        path = self._location.folder / f"stage{stage}-{index}-version{order.version}.safetensors"
        place, base = (order.version, stage, index), old.checksum if old else ""
        attempts = [
            (m.FetchBucket(*place, base=base, host=self._location.host), True),
            (m.FetchBucket(*place, base=base), True),  # if the link failed
            (m.FetchBucket(*place), True),  # all of its bytes
            (m.FetchBucket(*place), False),  # and from the learner itself
        ]
        for request, use_relays in attempts:
            reply = self._upstream.fetch(order, request, use_relays)
            if reply is None:
                return None
            if _write(reply, old, path):
                header = reply.header
                delta = reply.content.tobytes() if header.is_delta else None
                stored = StoredBucket(
                    order.version, header.count, header.checksum, path, base, delta
                )
                self._stored[stage, index] = stored
                if old is not None and isinstance(old.content, Path):
                    old.content.unlink()
                return stored
        raise OSError(f"Bucket {index} of version {order.version} keeps arriving damaged.")

    def _staged_tensors(self) -> list[tuple[str, list[int]]]:
        tensors = []
        for path in self._location.folder.iterdir():
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                tensors += [(name, file.get_slice(name).get_shape()) for name in names]
        return tensors

    def _find(self, request: m.FetchBucket) -> StoredBucket | m.Gone | m.NotYet:
        stored = self._stored.get((request.stage, request.index))
        if stored is not None and stored.version == request.version:
            return stored
        if request.version == self._begun.version:
            is_coming = not self._gave_up
        else:
            is_coming = request.version >= self._order.version
        return m.NotYet() if is_coming else m.Gone(request.version)


def _write(reply: FetchedBucket, old: StoredBucket | None, path: Path) -> bool:
    """Write a fetched bucket to `path`. Return False if it did not come out as the learner's."""
    header, content = reply.header, reply.content
    if header.path is not None:  # a file on this host, which its owner has checked
        with contextlib.suppress(OSError):  # the file is gone, or in another container
            os.link(header.path, path)
            return True
        return False
    if header.is_delta and old is not None and isinstance(old.content, Path):
        content = np.fromfile(old.content, np.uint8)
        try:
            apply_delta(content, reply.content.tobytes())
        except ValueError:
            return False
    if checksum_of(content) != header.checksum:
        return False
    path.write_bytes(content.data)
    return True
