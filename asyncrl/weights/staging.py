"""This module turns what a replica has fetched of one bucket into a checked file."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from asyncrl.weights.buckets import checksum_of
from asyncrl.weights.delta import apply_delta
from asyncrl.weights.shared_files import claim, link, map_file
from asyncrl.weights.upstream import FetchedBucket


@dataclass(frozen=True)
class StagedFile:
    path: Path
    source: Path | None = None  # the other process's file that this one is a link to
    # The mapping is kept, since making one takes a third as long as patching the file.
    memory: np.ndarray | None = None


def write_bucket(reply: FetchedBucket, old: StagedFile | None, path: Path) -> StagedFile | None:
    """Put a fetched bucket at `path`. Return None if it did not come out as the learner's.

    The `old` file is gone afterwards. If no other replica links to it, it has become the new one.
    """
    header = reply.header
    is_ours = old is not None and claim(old.path, path)
    if header.path is not None:  # a file on this host, which its owner has checked
        path.unlink(missing_ok=True)
        return StagedFile(path, Path(header.path)) if link(Path(header.path), path) else None
    if header.is_delta and header.size == 0:  # the bucket has not changed
        return replace(old, path=path, source=None) if old else None
    memory = None
    if old and is_ours and (header.is_delta or path.stat().st_size == header.size):
        memory = map_file(path) if old.memory is None else old.memory
    content = reply.content
    if header.is_delta:
        content = np.fromfile(path, np.uint8) if memory is None else memory
    if not _comes_out_right(content, reply):
        path.unlink(missing_ok=True)
        return None
    if memory is None:
        path.unlink(missing_ok=True)
        path.write_bytes(content.data)
    elif not header.is_delta:
        memory[:] = content
    return StagedFile(path, memory=memory)


def _comes_out_right(content: np.ndarray, reply: FetchedBucket) -> bool:
    try:
        if reply.header.is_delta:
            apply_delta(content, reply.content.tobytes())
    except ValueError:
        return False
    return checksum_of(content) == reply.header.checksum
