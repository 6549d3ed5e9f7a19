"""These functions run a linear-attention layer's convolution and recurrence over a pack.

The recurrence goes through each shared token once. Where sequences part, each goes on from the
state that their common prefix has left.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.packing.pack import Pack

# A recurrence takes inputs of [1, tokens, ...] and a state, and returns its output and next state.
Recurrence = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Branches:
    """A pack is cut into branches, which are runs of tokens inside which no sequences part."""

    lengths: list[int]
    parents: list[int]  # the branch that each goes on from, or -1 if it starts a sequence
    previous: Tensor  # the place of each token's predecessor, or the pack's size if it has none

    @classmethod
    def of(cls, packed: Pack, device: torch.device) -> Self:
        size = len(packed.tokens)
        previous = np.full(size + 1, size)
        for path in packed.paths:
            previous[path[1:]] = path[:-1]
        jumps = np.flatnonzero(previous[:size] != np.arange(-1, size - 1))
        starts = sorted({*jumps.tolist(), *(previous[jumps] + 1).tolist()} - {size + 1})
        before = previous[starts].tolist()
        parents = [-1 if x == size else bisect.bisect_right(starts, x) - 1 for x in before]
        lengths = np.diff([*starts, size]).tolist()
        return cls(lengths, parents, torch.from_numpy(previous).to(device))


def causal_convolution(inputs: Tensor, weight: Tensor, branches: Branches) -> Tensor:
    """Convolve each channel of [tokens, channels] with its own row of [channels, kernel size]."""
    padded, weight = torch.nn.functional.pad(inputs, (0, 0, 0, 1)), weight.float()
    output, places = inputs * weight[:, -1], branches.previous[:-1]
    for distance in range(2, weight.shape[1] + 1):
        output = output + padded.index_select(0, places) * weight[:, -distance]
        places = branches.previous[places]
    return output.to(inputs.dtype)


def scan(recurrence: Recurrence, inputs: Sequence[Tensor], branches: Branches) -> Tensor:
    """Run a recurrence over a pack. The inputs and the result have the shape [1, tokens, ...]."""
    by_branch = zip(*(tensor.split(branches.lengths, dim=1) for tensor in inputs), strict=True)
    outputs: list[Tensor] = []
    states: list[Tensor] = []
    for parts, parent in zip(by_branch, branches.parents, strict=True):
        output, state = recurrence(parts, states[parent] if parent >= 0 else None)
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, dim=1)
