"""Which Hugging Face tensors each of Megatron's parameters holds, and how it is split."""

import re
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from asyncrl.models.architecture import EMBEDDING, Architecture

Split = Literal["none", "rows", "columns", "vocabulary", "experts"]

# A module in a layer: how tensor parallelism splits it, and the modules that it fuses.
LAYER_MODULES: dict[str, tuple[Split, list[str]]] = {
    "input_layernorm": ("none", ["input_layernorm"]),
    "pre_mlp_layernorm": ("none", ["post_attention_layernorm"]),
    "self_attention.q_layernorm": ("none", ["self_attn.q_norm"]),
    "self_attention.k_layernorm": ("none", ["self_attn.k_norm"]),
    "self_attention.linear_qkv": ("rows", [f"self_attn.{part}_proj" for part in "qkv"]),
    "self_attention.linear_proj": ("columns", ["self_attn.o_proj"]),
    "mlp.linear_fc1": ("rows", ["mlp.gate_proj", "mlp.up_proj"]),
    "mlp.linear_fc2": ("columns", ["mlp.down_proj"]),
    "mlp.router": ("none", ["mlp.gate"]),
}
# Transformer Engine fuses a norm with the next module, and a rank's experts with each other.
FROM_TRANSFORMER_ENGINE = {
    r"self_attention\.linear_qkv\.layer_norm_weight": "input_layernorm.weight",
    r"mlp\.linear_fc1\.layer_norm_weight": "pre_mlp_layernorm.weight",
    r"experts\.(linear_fc\d)\.weight(\d+)": r"experts.local_experts.\2.\1.weight",
}


@dataclass(frozen=True)
class NameRule:
    split: Split
    names: list[str]


def rule_for(name: str, model: Architecture, first_layer: int, first_expert: int) -> NameRule:
    """A rank counts its layers and its experts from 0."""
    if name == "embedding.word_embeddings.weight":
        return NameRule("vocabulary", [EMBEDDING])
    if name == "output_layer.weight":
        return NameRule("vocabulary", [EMBEDDING if model.tied_embeddings else "lm_head.weight"])
    if name == "decoder.final_layernorm.weight":
        return NameRule("none", ["model.norm.weight"])
    for fused, plain in FROM_TRANSFORMER_ENGINE.items():
        name = re.sub(fused, plain, name)
    match = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)\.(weight|bias)", name)
    assert match, name
    if expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.+)", match[2]):
        split: Split = "experts"
        prefix = f"mlp.experts.{first_expert + int(expert[1])}"
        modules = [module.replace("mlp", prefix) for module in LAYER_MODULES[f"mlp.{expert[2]}"][1]]
    else:
        split, modules = LAYER_MODULES[match[2]]
    layer = first_layer + int(match[1])
    return NameRule(split, [f"model.layers.{layer}.{module}.{match[3]}" for module in modules])


def unfuse(shard: Tensor, parts: int, model: Architecture) -> tuple[Tensor, ...]:
    """The parts of a fused shard, in the order of its rule's names, without copying."""
    if parts != 3:
        return shard.chunk(parts)
    # Attention is fused by key head: the queries that share it, then its key, then its value.
    sizes = [model.heads // model.kv_heads * model.head_size, model.head_size, model.head_size]
    return shard.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
