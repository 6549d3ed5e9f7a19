"""Every storage is ordinary memory with a label that says which side it is on."""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

GPU, HOST = "gpu", "host"
waits = Counter()  # for the device, by the line that waited
attention_calls = Counter()  # forward ones, by kernel


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def has_memory(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def side_of(tensor):
    """None for what C++ made out of nothing, which goes with either side."""
    return getattr(tensor.untyped_storage(), "side", None) if has_memory(tensor) else None


def put(tensor, side):
    if has_memory(tensor):
        tensor.untyped_storage().side = side
    return tensor


def put_new(result, side):
    for tensor in tensors_in(result):
        if side_of(tensor) is None:
            put(tensor, side)
    return result


def count_wait():
    frame = sys._getframe(1)
    while frame.f_back and {"torch", "emulated_gpu"} & set(Path(frame.f_code.co_filename).parts):
        frame = frame.f_back
    waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1
