"""This module writes the learner's large files so that a slow disk differs from a stuck one."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from asyncrl.records.checksums import Checksum

WRITE_BYTES = 2**22
SYNC_BYTES = 2**28  # an fsync shows no progress, so files are synced after this many bytes

Progress = Callable[[], None]


def ignore_progress() -> None:
    pass


class WatchedFile(io.RawIOBase):
    """This file reports progress for each piece that it writes, and keeps a checksum of all."""

    def __init__(self, file: BinaryIO, on_progress: Progress) -> None:
        self.error: OSError | None = None
        self._file, self._on_progress = file, on_progress
        self._digest, self._size, self._synced = xxhash.xxh3_64(), 0, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        view = memoryview(content)
        try:
            for start in range(0, view.nbytes, WRITE_BYTES):
                piece = view.cast("B")[start : start + WRITE_BYTES]
                self._file.write(piece)
                self._digest.update(piece)
                self._size += len(piece)
                self._on_progress()
                if self._size - self._synced >= SYNC_BYTES:
                    self.sync()
        except OSError as error:
            self.error = error
            raise
        return view.nbytes

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = self._size
        self._on_progress()

    def checksum(self) -> Checksum:
        return Checksum(self._size, self._digest.hexdigest())


@contextmanager
def create_file(path: Path, on_progress: Progress) -> Iterator[WatchedFile]:
    """Open a file for writing. When the block has ended, its content is on the disk."""
    with path.open("wb") as file:
        watched = WatchedFile(file, on_progress)
        try:
            yield watched
        finally:
            if watched.error:  # torch reports a failed write as confusion about the file's position
                raise watched.error
        watched.sync()


def write_file(path: Path, content: Any, on_progress: Progress) -> Checksum:
    """Write bytes, or any other buffer, durably."""
    with create_file(path, on_progress) as file:
        file.write(content)
    return file.checksum()
