"""This module describes a rank's part of a checkpoint as boxes within the model's tensors.

The distributed optimizer gives each rank a run of a parameter's flattened elements. Megatron either
saves those runs as they are, which no other TP or PP can load, or gathers the whole optimizer on
every rank first. But a run of a matrix is at most three boxes, and any layout can load boxes.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """A piece is one box of values within one of a checkpoint's tensors."""

    key: str  # The whole tensor has an axis for the experts, and one for layers that are alike.
    whole: torch.Size
    offsets: torch.Size
    data: Tensor  # a view of the live tensor, with as many axes as the whole
    is_padded: bool  # true for the vocabulary's tensors, whose padding depends on the layout


@dataclass(frozen=True)
class ParameterLocation:
    """A location says where a rank's parameter or buffer lies in the whole model."""

    parts: list[ShardedTensor]  # consecutive rows of the tensor: two for gate and up, otherwise one

    @property
    def is_first_in_model(self) -> bool:
        """This is False for a norm's other copies under TP, and a tied embedding's under PP."""
        return not any(self.parts[0].replica_id[:2])

    @property
    def is_first_copy(self) -> bool:
        """This is True on exactly one of the ranks that hold these values."""
        return not any(self.parts[0].replica_id)

    def pieces(self, values: Tensor, start: int = 0, prefix: str = "") -> Iterator[Piece]:
        """Cut up values that belong to the parameter's flattened elements from `start` on."""
        flat = values.detach().view(-1)
        for part in self.parts:
            size, outer = math.prod(part.local_shape), (0,) * part.prepend_axis_num
            run = range(max(start, 0), min(start + len(flat), size))
            for first, corner, shape in boxes_of(run, part.local_shape):
                data = flat[first - start :][: math.prod(shape)].view((1,) * len(outer) + shape)
                offsets = map(sum, zip(part.global_offset, outer + corner, strict=True))
                key, whole = canonical(prefix + part.key), torch.Size(part.global_shape)
                yield Piece(key, whole, torch.Size(offsets), data, part.allow_shape_mismatch)
            start -= size


def places_of(policy: Any) -> dict[Tensor, ParameterLocation]:
    """Locate each of this rank's parameters, and each buffer that belongs to the model."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    found = {}
    for entry in policy.sharded_state_dict(metadata={"dp_cp_group": group}).values():
        if isinstance(entry, ShardedTensorFactory):
            found[entry.data] = ParameterLocation(entry.build())
        elif isinstance(entry, ShardedTensor):
            found[entry.data] = ParameterLocation([entry])
    tensors = [*policy.parameters(), *(tensor for _, tensor, _ in policy.model_tensors())]
    return {tensor: found[tensor] for tensor in tensors}


def boxes_of(
    run: range, shape: tuple[int, ...]
) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """Cut a run of a tensor's elements into boxes: first element, corner and shape."""
    first = run.start
    while first < run.stop:
        corner, box = [int(x) for x in np.unravel_index(first, shape)], [1] * len(shape)
        for axis in reversed(range(len(shape))):
            box[axis] = min(shape[axis] - corner[axis], (run.stop - first) // math.prod(box))
            if box[axis] < shape[axis]:
                break
        yield first, tuple(corner), tuple(box)
        first += math.prod(box)


def canonical(key: str) -> str:
    """Give a tensor one name, whichever of Megatron's optimizers and layers gave it another."""
    key = re.sub(r"^chained_\d+\.", "", key)
    key = key.replace("optimizer.state.fp32_param.", "optimizer.state.param.")
    return key.replace(".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_")
