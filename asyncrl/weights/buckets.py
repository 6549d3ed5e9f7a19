"""A bucket is a safetensors file in memory. The same tensors always give the same layout."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

if TYPE_CHECKING:
    from torch import Tensor

BUCKET_BYTES = 16 * 2**20
CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
SIZE_BYTES = 8  # at the start, for the size of the header


def as_buckets(
    tensors: Iterable[tuple[str, "Tensor"]], dtype: str, size: int = BUCKET_BYTES
) -> Iterator[np.ndarray]:
    """Pack named tensors, cast to `dtype`, into buckets that each close once they reach `size`."""
    width, chosen, filled = 4 if dtype == "float32" else 2, {}, 0
    for name, tensor in tensors:
        chosen[name] = tensor
        filled += tensor.numel() * width
        if filled >= size:
            yield _fill(chosen, dtype, width)
            chosen, filled = {}, 0
    if chosen:
        yield _fill(chosen, dtype, width)


def checksum_of(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def open_bucket(bucket: np.ndarray) -> tuple[dict[str, list[int]], np.ndarray]:
    """Return a bucket's tensor shapes by name, and the tensors' bytes in that order."""
    end = SIZE_BYTES + int.from_bytes(bucket[:SIZE_BYTES].tobytes(), "little")
    header = json.loads(bucket[SIZE_BYTES:end].tobytes())
    del header["__metadata__"]
    return {name: entry["shape"] for name, entry in header.items()}, bucket[end:]


def _fill(tensors: dict[str, "Tensor"], dtype: str, width: int) -> np.ndarray:
    """Write tensors into a new bucket.

    The learner waits for this, and safetensors' own writer would copy each tensor three times.
    """
    import torch

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * width
        header[name] = {"dtype": CODES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    first = SIZE_BYTES + len(text)
    bucket = np.empty(first + end, np.uint8)
    bucket[:first] = np.frombuffer(len(text).to_bytes(SIZE_BYTES, "little") + text, np.uint8)
    numbers = torch.from_numpy(bucket[first:]).view(getattr(torch, dtype))
    places = numbers.split([tensor.numel() for tensor in tensors.values()])
    for place, tensor in zip(places, tensors.values(), strict=True):
        place.view(tensor.shape).copy_(tensor)
    return bucket
