"""With LoRA, a version is the frozen model and one more bucket from each rank, of adapters.

The frozen buckets never change, so they cross the network once. Engines load plain weights, so the
first replica on each host merges the adapters into them, and the others link to its files.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asyncrl.weights import buckets
from asyncrl.weights.shared_files import claim, link, map_file

if TYPE_CHECKING:
    from torch import Tensor

MERGED = "merged"  # the folder of merged files, inside that of the staged ones
WAIT_S = 60.0  # how long to wait for another replica to merge one bucket


def adapter_bucket(
    adapters: dict[str, tuple["Tensor", "Tensor"]], scale: float, dtype: str
) -> np.ndarray:
    """Pack A and B by the name of the weight that they adapt. `dtype` is that of merged weights."""
    tensors = {}
    for name, (a, b) in adapters.items():
        tensors[f"{name}.lora_A"], tensors[f"{name}.lora_B"] = a.detach(), b.detach()
    return buckets.as_bucket(tensors, "float32", lora_scale=repr(scale), merged_dtype=dtype)


def holds_adapters(bucket: np.ndarray) -> bool:
    return "lora_scale" in buckets.metadata_of(bucket)


def merge(
    frozen: np.ndarray, adapters: np.ndarray, allocate: buckets.Allocate = buckets.new_buffer
) -> np.ndarray:
    """Return a bucket of the frozen one's tensors, with their adapters added in float32."""
    about, factors = buckets.metadata_of(adapters), buckets.tensors_in(adapters)
    shapes, metadata = buckets.open_bucket(frozen)[0], buckets.metadata_of(frozen)
    merged = buckets.empty_bucket(shapes, about["merged_dtype"], allocate, **metadata)
    places = buckets.tensors_in(merged)
    for name, weight in buckets.tensors_in(frozen).items():
        if f"{name}.lora_A" in factors:
            change = factors[f"{name}.lora_B"] @ factors[f"{name}.lora_A"]
            weight = weight.add(change, alpha=float(about["lora_scale"]))
        places[name].copy_(weight)
    return merged


def merge_file(frozen: Path, adapters: Path, old: Path | None) -> None:
    """Write a staged file's merged twin, into the file of an `old` twin if that is free."""
    draft = twin_of(frozen).with_suffix(".draft")
    if old and not claim(old, draft):
        draft.unlink()
    merge(map_file(frozen), map_file(adapters), functools.partial(map_file, draft))
    draft.rename(twin_of(frozen))


def link_to_twin(frozen: Path, theirs: Path, on_wait: Callable[[], None]) -> bool:
    """Wait for another replica to merge `theirs`, and link to the result. It may never come."""
    deadline = time.monotonic() + WAIT_S
    while not link(twin_of(theirs), twin_of(frozen)):
        if not theirs.exists() or time.monotonic() > deadline:
            return False
        on_wait()
        time.sleep(0.005)
    return True


def twin_of(frozen: Path) -> Path:
    return frozen.parent / MERGED / frozen.name
