"""A replica fetches each version in the background, stages it in shared memory, and relays it.

Replicas on one host share a staged file by hard links, so it outlives the replica that fetched it.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asyncrl.models.architecture import Architecture
from asyncrl.weights import adapters
from asyncrl.weights.bucket_server import BucketServer, StoredBucket
from asyncrl.weights.buckets import open_bucket, worker_threads
from asyncrl.weights.collective_receiver import StagedVersion
from asyncrl.weights.followers import Followers
from asyncrl.weights.names import check_names
from asyncrl.weights.staging import StagedFile, write_bucket
from asyncrl.weights.upstream import Upstream
from asyncrl.wire import messages as m

Place = tuple[int, int]  # a learner rank's place among the sources, and a bucket's index there

RETRY_S = 1.0  # a failed fetch is retried after this long, but a new order usually comes first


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
        self._gave_up = False  # whether the order that was last begun has been abandoned
        self._retry_at = 0.0
        self._stored: dict[Place, StoredBucket] = {}
        self._files: dict[Place, StagedFile] = {}
        self._merged: dict[Place, Path] = {}
        self._last_relay: list[str] = []  # the last relay used; empty if the learner was asked
        self._fetching: Future[StagedVersion | None] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weight-receiver")
        self._workers = ThreadPoolExecutor(worker_threads(), thread_name_prefix="weight-stager")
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
        self._thread.shutdown()
        self._workers.shutdown()

    def _fetch_everywhere(self, order: m.Serve) -> StagedVersion | None:
        if self._followers is None:
            return self._stage(order)
        self._followers.order(m.Serve(order.version, order.sources, [self.relay]))
        staged = self._stage(order)
        return staged if self._followers.have_staged() else None

    def _stage(self, order: m.Serve) -> StagedVersion | None:
        began, is_gone = time.monotonic(), threading.Event()
        self._drop_links(order)

        def stage(place: Place) -> None:
            if not is_gone.is_set() and not self._stage_bucket(order, place):
                is_gone.set()
                # Give up at once, since the replica's other nodes wait for the bucket.
                self._gave_up = True

        firsts = [(source, 0) for source in range(len(order.sources))]
        with self._upstream.one_version():
            list(self._workers.map(stage, firsts))
            if is_gone.is_set():
                return None
            counts = [self._stored[first].count for first in firsts]
            rest = [(source, index) for source, n in enumerate(counts) for index in range(1, n)]
            # The learner's ranks encode side by side, each from its first bucket on.
            list(self._workers.map(stage, sorted(rest, key=lambda place: place[1])))
        if is_gone.is_set():
            return None
        folder = self._location.folder
        if adapters.holds_adapters(_mapped(self._files[0, counts[0] - 1].path)):
            folder = self._merge_adapters(counts)
        shapes = [open_bucket(_mapped(path))[0] for path in folder.glob("*.safetensors")]
        check_names(order.version, [pair for x in shapes for pair in x.items()], self._model)
        return StagedVersion(order.version, folder, time.monotonic() - began)

    def _drop_links(self, order: m.Serve) -> None:
        """Let go of others' files, which they can then reuse, if they are to be asked again."""
        for place, file in [*self._files.items()] if order.relays[:1] == self._last_relay else []:
            if file.source and self._stored[place].version != order.version:
                del self._stored[place], self._files[place]
                file.path.unlink()
                if place in self._merged:
                    self._merged.pop(place).unlink()
        self._last_relay = order.relays[:1]

    def _stage_bucket(self, order: m.Serve, place: Place) -> bool:
        """Return False if the version is gone."""
        if place in self._stored and self._stored[place].version == order.version:
            return True
        name = f"rank{place[0]}-{place[1]}-version{order.version}.safetensors"
        path = self._location.folder / name
        # After a failed link or delta, the next attempt asks for all of the bucket's bytes.
        for host, use_relays in [(self._location.host, True), (None, True), (None, False)]:
            old = self._stored.get(place)
            base = old.checksum if old else ""
            request = m.FetchBucket(order.version, *place, base, host)
            reply = self._upstream.fetch(order, request, use_relays)
            if reply is None:
                return False
            self._stored.pop(place, None)
            if file := write_bucket(reply, self._files.pop(place, None), path):
                header, self._files[place] = reply.header, file
                delta = reply.content.tobytes() if header.is_delta else None
                self._stored[place] = StoredBucket(
                    order.version, header.count, header.checksum, path, base, delta
                )
                self._on_progress()
                return True
        raise OSError(f"Bucket {place[1]} of version {order.version} keeps arriving damaged.")

    def _merge_adapters(self, counts: list[int]) -> Path:
        """Merge each source's last bucket into its others, and return the folder of the results."""
        folder, is_alone = self._location.folder / adapters.MERGED, threading.Event()
        folder.mkdir(exist_ok=True)

        def merge(place: Place) -> None:
            frozen, old = self._files[place], self._merged.pop(place, None)
            if frozen.source and not is_alone.is_set():
                if old:
                    old.unlink()
                    old = None
                if not adapters.link_to_twin(frozen.path, frozen.source, self._on_progress):
                    is_alone.set()
            self._merged[place] = adapters.twin_of(frozen.path)
            if old or not self._merged[place].exists():
                last = self._files[place[0], counts[place[0]] - 1]
                adapters.merge_file(frozen.path, last.path, old)
            self._on_progress()

        places = [(source, index) for source, n in enumerate(counts) for index in range(n - 1)]
        list(self._workers.map(merge, places))
        return folder

    def _find(self, request: m.FetchBucket) -> StoredBucket | m.Gone | m.NotYet:
        stored = self._stored.get((request.source, request.index))
        if stored is not None and stored.version == request.version:
            return stored
        if request.version == self._begun.version:
            is_coming = not self._gave_up
        else:
            is_coming = request.version >= self._order.version
        return m.NotYet() if is_coming else m.Gone(request.version)


def _mapped(path: Path) -> np.ndarray:
    """Map the file into memory, so that only the pages that are read take any time."""
    return np.memmap(path, np.uint8, "r")
