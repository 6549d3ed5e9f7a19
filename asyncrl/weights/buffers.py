"""The learner writes each version into the memory that an earlier version has left.

New memory costs more time than the copy into it, and the learner stands still for both.
"""

import itertools
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asyncrl.weights.buckets import Allocate, new_buffer
from asyncrl.weights.shared_files import claim, map_file


@dataclass(frozen=True)
class _Buffer:
    memory: np.ndarray
    path: Path | None = None  # the file that the memory maps, if there is one


class Buffers:
    """This pool keeps one spare buffer for each of a version's buckets.

    Buffers are files if there is a `folder`, and otherwise `pinned` memory or plain memory.
    """

    def __init__(self, pinned: bool = False, folder: Path | None = None) -> None:
        self.folder, self._pinned = folder, pinned
        self._spares: dict[int, _Buffer] = {}  # by the bucket's index
        self._paths: dict[int, Path] = {}  # by the id of a bucket that is in use
        self._names = itertools.count()

    def for_next_version(self) -> Allocate:
        """Return the function that gives a version's buckets their memory, in their order."""
        indexes = itertools.count()
        return lambda size: self._lend(next(indexes), size)

    def path_of(self, bucket: np.ndarray) -> Path | None:
        return self._paths.get(id(bucket))

    def _lend(self, index: int, size: int) -> np.ndarray:
        """The buffer comes back once no reader, socket or broadcast has a view of the bucket."""
        buffer = self._reuse(index, size) or self._create(size)
        bucket = np.frombuffer(buffer.memory.data, np.uint8)
        if buffer.path:
            self._paths[id(bucket)] = buffer.path
        weakref.finalize(bucket, self._take_back, index, buffer, id(bucket)).atexit = False
        return bucket

    def _take_back(self, index: int, buffer: _Buffer, bucket_id: int) -> None:
        self._paths.pop(bucket_id, None)
        if self._spares.setdefault(index, buffer) is not buffer and buffer.path:
            buffer.path.unlink(missing_ok=True)

    def _reuse(self, index: int, size: int) -> _Buffer | None:
        spare = self._spares.pop(index, None)
        if spare is None or spare.path is None:
            return spare if spare and len(spare.memory) == size else None
        path = spare.path.with_name(f"bucket{next(self._names)}")
        if claim(spare.path, path) and len(spare.memory) == size:
            return _Buffer(spare.memory, path)
        path.unlink()
        return None

    def _create(self, size: int) -> _Buffer:
        if self.folder:
            path = self.folder / f"bucket{next(self._names)}"
            try:
                return _Buffer(map_file(path, size), path)
            except OSError:  # the bucket goes by socket; a replica without room says so itself
                path.unlink(missing_ok=True)
        if self._pinned:
            import torch

            return _Buffer(torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())
        return _Buffer(new_buffer(size))
