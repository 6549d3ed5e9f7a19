"""The arithmetic that a model needs, however it is carried out."""

import math
from typing import NamedTuple

from asyncrl.models.architecture import Architecture, tensor_shapes


class Flops(NamedTuple):
    """Of a forward pass. A backward pass takes twice as many."""

    layers: float  # for a token
    head: float  # for a token whose logits are needed
    pair: float  # for two tokens in attention


def flops_of(model: Architecture) -> Flops:
    share_of_experts = model.experts_per_token / model.experts if model.experts else 1
    weights = 0.0
    for name, shape in tensor_shapes(model).items():
        if name.startswith("model.layers.") and len(shape) == 2:
            weights += math.prod(shape) * (share_of_experts if ".experts." in name else 1)
    head = 2 * model.vocab_size * model.hidden_size
    return Flops(2 * weights, head, 4 * model.layers * model.heads * model.head_size)
