"""This module finds the family's rule for each tensor of a rank, and takes fused tensors apart."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from asyncrl.errors import RunError
from asyncrl.models.architecture import Architecture, family_of, layer_rules
from asyncrl.models.family import EMBEDDING, OUTPUT, TensorRule, TensorRules

# Transformer Engine fuses a norm with the next module, and a rank's experts with each other.
FROM_TRANSFORMER_ENGINE = {
    r"self_attention\.linear_qkv\.layer_norm_weight": "input_layernorm.weight",
    r"mlp\.linear_fc1\.layer_norm_weight": "pre_mlp_layernorm.weight",
    r"experts\.(linear_fc\d)\.weight(\d+)": r"experts.local_experts.\2.\1.weight",
}


def rules_for(
    names: Iterable[str], model: Architecture, layers: range, first_expert: int
) -> TensorRules:
    """Find the rule for each of these names, in which a rank counts layers and experts from 0."""
    known = family_of(model).outer_tensors(model)
    if model.tied_embeddings:
        known = known | {OUTPUT: known[EMBEDDING]}
    for place, index in enumerate(layers):
        in_layer = layer_rules(model, index)
        known = known | {f"decoder.layers.{place}.{name}": in_layer[name] for name in in_layer}
    rules = {}
    for name in names:
        plain = _plain_name(name, first_expert)
        if plain not in known:
            raise RunError(f"The family {model.family} has no rule for the learner's {plain}.")
        rules[name] = known[plain]
    return rules


def unfuse(shard: Tensor, rule: TensorRule) -> tuple[Tensor, ...]:
    """Return views of the parts of a fused shard, in the order of the rule's names."""
    if rule.views:
        return rule.views_of(shard)
    if turns := rule.interleaved_rows:
        return shard.unflatten(0, (-1, sum(turns))).split(list(turns), dim=1)
    rows = [shape[0] for shape in rule.shapes.values()]
    return shard.split([count * len(shard) // sum(rows) for count in rows])


def fuse_outputs(parts: list[Tensor], rule: TensorRule) -> Tensor:
    """Join the outputs of a fused layer's parts, in the order in which that layer gives them."""
    if not rule.interleaved_rows:
        return torch.cat(parts, dim=-1)
    pairs = zip(parts, rule.interleaved_rows, strict=True)
    return torch.cat([part.unflatten(-1, (-1, rows)) for part, rows in pairs], dim=-1).flatten(-2)


def _plain_name(name: str, first_expert: int) -> str:
    """Give the name as torch's modules have it, with an expert's number in the whole model."""
    for fused, plain in FROM_TRANSFORMER_ENGINE.items():
        name = re.sub(fused, plain, name)
    return re.sub(r"(?<=\.local_experts\.)\d+", lambda own: str(first_expert + int(own[0])), name)
