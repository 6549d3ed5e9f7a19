"""A bucket is a safetensors file in memory. The same tensors always give the same layout."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from asyncrl.models.architecture import bytes_per_number

if TYPE_CHECKING:
    from torch import Tensor

SMALLEST_BUCKET, LARGEST_BUCKET = 2**24, 2**28
BUCKETS_WANTED = 64  # enough for several cores and relays to work side by side
MOST_THREADS = 8
CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
IN_FLOAT32 = "in_float32"  # This key of the metadata lists the tensors that never get 16 bits.
SIZE_BYTES = 8  # a bucket starts with this many bytes, which give the size of its header
ENTRY_BYTES = 256  # more than a tensor takes in the header

Allocate = Callable[[int], np.ndarray]  # returns so many bytes


def bucket_size(model_bytes: int) -> int:
    """Choose a power of two, because torch rounds pinned memory up to one."""
    size = 2 ** math.ceil(math.log2(model_bytes / BUCKETS_WANTED))
    return min(max(size, SMALLEST_BUCKET), LARGEST_BUCKET)


def worker_threads() -> int:
    """Return how many buckets a process encodes or stages at once."""
    return min(len(os.sched_getaffinity(0)), MOST_THREADS)


def new_buffer(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def as_buckets(
    tensors: Iterable[tuple[str, "Tensor"]],
    dtype: str,
    size: int,
    allocate: Allocate = new_buffer,
    in_float32: Collection[str] = (),
) -> Iterator[np.ndarray]:
    """Pack named tensors into buckets. Only a single tensor can exceed `size`.

    All tensors are cast to `dtype`, except for those that `in_float32` names.
    """

    def bucket_of(chosen: dict[str, "Tensor"]) -> np.ndarray:
        kept = " ".join(name for name in chosen if name in in_float32)
        return as_bucket(chosen, dtype, allocate, **({IN_FLOAT32: kept} if kept else {}))

    chosen, filled = dict[str, "Tensor"](), 0
    for name, tensor in tensors:
        needed = tensor.numel() * bytes_per_number(dtype) + ENTRY_BYTES
        if name in in_float32:  # Its name also goes into the metadata.
            needed = tensor.numel() * bytes_per_number("float32") + 2 * ENTRY_BYTES
        if chosen and filled + needed > size:
            yield bucket_of(chosen)
            chosen, filled = {}, 0
        chosen[name] = tensor
        filled += needed
    if chosen:
        yield bucket_of(chosen)


def as_bucket(
    tensors: dict[str, "Tensor"], dtype: str, allocate: Allocate = new_buffer, **metadata: str
) -> np.ndarray:
    """Write tensors into one bucket.

    The learner waits for this, and safetensors' own writer would copy each tensor three times.
    """
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    bucket = empty_bucket(shapes, dtype, allocate, **metadata)
    for name, place in tensors_in(bucket).items():
        place.copy_(tensors[name])
    return bucket


def empty_bucket(
    shapes: Mapping[str, Sequence[int]], dtype: str, allocate: Allocate, **metadata: str
) -> np.ndarray:
    """Return a bucket that has its header, and whose tensors have yet to be written."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end, kept = 0, metadata.get(IN_FLOAT32, "").split()
    for name in dict.fromkeys([*kept, *shapes]):  # With the wider ones first, all are aligned.
        own, shape = "float32" if name in kept else dtype, shapes[name]
        start, end = end, end + math.prod(shape) * bytes_per_number(own)
        header[name] = {"dtype": CODES[own], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    first = SIZE_BYTES + len(text)
    bucket = allocate(first + end)
    bucket[:first] = np.frombuffer(len(text).to_bytes(SIZE_BYTES, "little") + text, np.uint8)
    return bucket


def checksum_of(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def metadata_of(bucket: np.ndarray) -> dict[str, str]:
    return _split(bucket)[0]


def open_bucket(bucket: np.ndarray) -> tuple[dict[str, list[int]], np.ndarray]:
    """Return a bucket's tensor shapes by name, and the tensors' bytes in that order."""
    _, entries, content = _split(bucket)
    return {name: entry["shape"] for name, entry in entries.items()}, content


def tensors_in(bucket: np.ndarray) -> dict[str, "Tensor"]:
    """Return a bucket's tensors, which share its memory."""
    import torch

    _, entries, content = _split(bucket)
    dtypes = {code: getattr(torch, name) for name, code in CODES.items()}
    return {
        name: torch.from_numpy(content[slice(*entry["data_offsets"])])
        .view(dtypes[entry["dtype"]])
        .view(entry["shape"])
        for name, entry in entries.items()
    }


def _split(bucket: np.ndarray) -> tuple[dict[str, str], dict[str, Any], np.ndarray]:
    end = SIZE_BYTES + int.from_bytes(bucket[:SIZE_BYTES].tobytes(), "little")
    header = json.loads(bucket[SIZE_BYTES:end].tobytes())
    return header.pop("__metadata__"), header, bucket[end:]
