"""This module counts the arithmetic that a model needs, however it is carried out."""

import math
from collections import Counter
from typing import NamedTuple

from asyncrl.models.architecture import Architecture, family_of, layers_of


class Flops(NamedTuple):
    """These are the FLOPs of a forward pass. A backward pass takes twice as many."""

    layers: float  # the layers' FLOPs for one token
    head: float  # the output matrix's FLOPs for a token whose logits are needed
    pair: float  # attention's FLOPs for one pair of tokens


def flops_of(model: Architecture) -> Flops:
    """A token meets each matrix of each layer once, but only those of its chosen experts."""
    family, weights, pair = family_of(model), 0.0, 0
    for layer, count in Counter(layers_of(model)).items():
        pair += count * family.pair_flops(model, layer)
        if layer.linear:  # A token reads the state for its key and its query, and writes it once.
            weights += count * 3 * layer.linear.state_size
        for rule in family.layer_tensors(model, layer).values():
            share = model.experts_per_token / model.experts if rule.split == "experts" else 1
            if rule.is_matrix or rule.split == "experts":
                weights += count * share * sum(map(math.prod, rule.shapes.values()))
    return Flops(2 * weights, 2 * model.vocab_size * model.hidden_size, pair)
