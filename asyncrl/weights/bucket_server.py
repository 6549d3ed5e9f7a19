"""Each learner rank and each relay has a bucket server, which hands out buckets on request."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener

PIECE_BYTES = 4 * 2**20  # small pieces let a slow link answer often, and be told from a dead one


@dataclass(frozen=True)
class StoredBucket:
    """This record holds one bucket of one version, with its delta from the one before if any."""

    version: int
    count: int  # how many buckets its learner rank has
    checksum: str
    content: np.ndarray | Path
    base: str = ""  # the checksum of the bucket that the delta applies to
    delta: bytes | None = None


BucketLookup = Callable[[m.FetchBucket], StoredBucket | m.Gone | m.NotYet]


class BucketServer:
    """A bucket server answers requests from a thread, with whatever `find` looks up.

    A peer on the same `host` gets the path of a bucket's file, and any other gets its bytes.
    """

    def __init__(
        self,
        key: bytes,
        ip: str,
        find: BucketLookup,
        host: str = "",
        answer_other: Callable[[m.Message], m.Message | None] | None = None,
    ) -> None:
        self.bytes_sent = 0
        self._find, self._host, self._answer_other = find, host, answer_other
        self._listener = Listener(key, ip)
        self.address = self._listener.address
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="bucket-server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)

    def _serve(self) -> None:
        while not self._closed.is_set():
            for peer, request in self._listener.receive(0.1):
                if isinstance(request, m.FetchBucket):
                    self._answer(peer, request)
                elif self._answer_other and (reply := self._answer_other(request)):
                    self._listener.send(peer, reply)
        self._listener.close(flush=False)

    def _answer(self, peer: bytes, request: m.FetchBucket) -> None:
        stored = self._find(request)
        if not isinstance(stored, StoredBucket):
            self._listener.send(peer, stored)
            return
        if isinstance(stored.content, Path) and request.host == self._host:
            whole = m.Bucket(stored.count, stored.checksum, 0, path=str(stored.content))
            self._listener.send(peer, whole)
            return
        if request.base == stored.checksum:  # an empty delta says that nothing has changed
            self._listener.send(peer, m.Bucket(stored.count, stored.checksum, 0, is_delta=True))
            return
        is_delta = stored.delta is not None and request.base == stored.base
        with contextlib.suppress(FileNotFoundError):  # a newer version has just taken its place
            size, piece = _piece(
                stored.delta if stored.delta and is_delta else stored.content, request.offset
            )
            self._listener.send(
                peer, m.Bucket(stored.count, stored.checksum, size, is_delta), piece
            )
            self.bytes_sent += len(piece)
            return
        self._listener.send(peer, m.Gone(request.version))


def _piece(content: np.ndarray | bytes | Path, offset: int) -> tuple[int, np.ndarray | bytes]:
    if not isinstance(content, Path):
        return len(content), content[offset : offset + PIECE_BYTES]
    with content.open("rb") as file:
        size = file.seek(0, 2)
        file.seek(offset)
        return size, file.read(PIECE_BYTES)
