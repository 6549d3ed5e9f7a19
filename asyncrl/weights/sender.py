"""Each learner stage holds versions in host memory, each with a delta from the one before.

Replicas pull, so the learner never waits for one, and a slow one skips to the newest version.
"""

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from asyncrl.weights.bucket_server import BucketServer, StoredBucket
from asyncrl.weights.buckets import checksum_of
from asyncrl.weights.collective_sender import Broadcaster
from asyncrl.weights.delta import make_delta
from asyncrl.wire import messages as m


class WeightSender:
    """A weight sender serves one learner stage's newest version, and those that it must keep."""

    def __init__(
        self,
        key: bytes,
        ip: str,
        broadcaster: Broadcaster | None = None,
        shared: Path | None = None,
    ) -> None:
        """Start serving.

        Given the folder `shared`, the sender makes no deltas, and moves buckets there for replicas
        to link to.
        """
        self._shared, self._bytes_shared = shared, 0
        # These two dicts are replaced and never changed, because other threads read them. Only the
        # lists in `_ready` grow, as buckets are encoded.
        self._versions: dict[int, list[np.ndarray]] = {}
        self._ready: dict[int, list[StoredBucket]] = {}
        self._kept: set[int] = set()
        self._broadcaster = broadcaster
        self._encoder = ThreadPoolExecutor(1, thread_name_prefix="weight-encoder")
        self._encoding: Future[None] | None = None
        self._server = BucketServer(key, ip, self._find, ip, self._answer_for_broadcaster)
        self.address = self._server.address

    @property
    def bytes_sent(self) -> int:
        broadcast = self._broadcaster.bytes_sent if self._broadcaster else 0
        return self._server.bytes_sent + self._bytes_shared + broadcast

    def offer(self, version: int, buckets: Iterable[np.ndarray], keep: bool) -> None:
        """Serve these buckets as the newest version. With `keep`, it stays until it is released."""
        # The last version's deltas go before the new copy comes, so memory holds two at most.
        self.wait_until_encoded()
        older = self._ready[max(self._ready)] if self._ready else []
        older[:] = [dataclasses.replace(stored, delta=None) for stored in older]
        contents, ready = list(buckets), list[StoredBucket]()
        if keep:
            self._kept.add(version)
        self._versions, self._ready = (
            self._versions | {version: contents},
            self._ready | {version: ready},
        )
        self._forget_old()
        if self._shared:
            self._bytes_shared += sum(map(len, contents))
            self._encoding = self._submit(_move_to_folder, version, contents, self._shared, ready)
        else:
            bases = [] if self._broadcaster else list(older)
            self._encoding = self._submit(_encode, version, contents, bases, ready)

    def wait_until_encoded(self) -> None:
        if self._encoding is not None:
            self._encoding.result()

    def stored(self, version: int) -> Iterator[np.ndarray]:
        """Yield the buckets of a version that the sender still holds."""
        self.wait_until_encoded()
        for content in [stored.content for stored in self._ready[version]]:
            yield np.fromfile(content, np.uint8) if isinstance(content, Path) else content

    def release(self, version: int) -> None:
        """Stop keeping a version that was offered with `keep`."""
        self._kept.discard(version)
        self._forget_old()

    def close(self) -> None:
        self._server.close()

    def _submit(self, work: Callable[..., None], *arguments: object) -> Future[None]:
        """A future keeps its error until someone asks, so the role is told as of a dead thread."""

        def run() -> None:
            try:
                work(*arguments)
            except BaseException:
                thread = threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs([*sys.exc_info(), thread]))
                raise

        return self._encoder.submit(run)

    def _forget_old(self) -> None:
        wanted = {max(self._versions), *self._kept}
        for version in self._ready.keys() - wanted if self._shared else []:
            self._submit(_unlink, self._ready[version])
        self._versions = {version: self._versions[version] for version in wanted}
        self._ready = {version: self._ready[version] for version in wanted}

    def _find(self, request: m.FetchBucket) -> StoredBucket | m.Gone | m.NotYet:
        ready = self._ready.get(request.version)
        if ready is None:
            return m.Gone(request.version)
        return ready[request.index] if request.index < len(ready) else m.NotYet()

    def _answer_for_broadcaster(self, request: m.Message) -> m.Message | None:
        return self._broadcaster.answer(request, self._versions) if self._broadcaster else None


def _encode(
    version: int, contents: list[np.ndarray], bases: list[StoredBucket], ready: list[StoredBucket]
) -> None:
    """Add each bucket to `ready` with its delta. Each older bucket is let go once it has served."""
    for content in contents:
        stored = StoredBucket(version, len(contents), checksum_of(content), content)
        if bases and isinstance((base := bases.pop(0)).content, np.ndarray):
            delta = make_delta(base.content, content)
            stored = dataclasses.replace(stored, base=base.checksum, delta=delta)
        ready.append(stored)


def _move_to_folder(
    version: int, contents: list[np.ndarray], folder: Path, ready: list[StoredBucket]
) -> None:
    count = len(contents)
    for index in range(count):
        content, path = contents.pop(0), folder / f"version{version}-{index}"
        stored = StoredBucket(version, count, checksum_of(content), content)
        try:
            path.write_bytes(content.data)
            ready.append(dataclasses.replace(stored, content=path))
        except OSError:  # the bucket goes by socket; a replica without room says so itself
            path.unlink(missing_ok=True)
            ready.append(stored)


def _unlink(buckets: list[StoredBucket]) -> None:
    for stored in buckets:
        if isinstance(stored.content, Path):
            stored.content.unlink()
