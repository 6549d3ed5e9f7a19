"""DeepSeek-V3 and Moonlight have latent attention, and experts behind a biased router."""

import math
from dataclasses import replace
from typing import Any

from msgspec import structs

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.families.shared import biased_experts, llama_style, rope
from asyncrl.models.family import LatentShape, Layer


def _read_config(hf_config: Any) -> Architecture:
    rotary_size, value_size = hf_config.qk_rope_head_dim, hf_config.v_head_dim
    head_size = hf_config.qk_nope_head_dim + rotary_size
    llama_style.refuse(
        {
            "attention_bias": hf_config.attention_bias,
            "partial rotary embeddings": rope.rotated_share(hf_config) != 1.0,
            "a head_dim other than qk_rope_head_dim": hf_config.head_dim != rotary_size,
            "values that are wider than keys": value_size > head_size,
            "latent attention with grouped heads": (
                hf_config.num_key_value_heads != hf_config.num_attention_heads
            ),
        }
    )
    latent = {
        "query_rank": hf_config.q_lora_rank,
        "key_value_rank": hf_config.kv_lora_rank,
        "rotary_size": rotary_size,
        "value_size": value_size,
        "is_interleaved": bool(hf_config.rope_interleave),
    }
    model = biased_experts.read_config(hf_config, latent=latent)
    frequencies = model.rope_frequencies or rope.plain_frequencies(model.rope_theta, rotary_size)
    return structs.replace(model, head_size=head_size, rope_frequencies=frequencies)


def _layers(model: Architecture) -> list[Layer]:
    latent = LatentShape(**model.details["latent"], score_gain=_score_gain(model))
    return biased_experts.layers(model, latent=latent)


def _score_gain(model: Architecture) -> float:
    """With `mscale_all_dim`, YaRN's gain applies to all of a query and all of a key."""
    scaling = model.rope_scaling or {}
    if not scaling.get("mscale_all_dim") or scaling["factor"] <= 1:
        return 1.0
    return (1 + 0.1 * scaling["mscale_all_dim"] * math.log(scaling["factor"])) ** 2


FAMILY = replace(
    llama.FAMILY,
    name="deepseek_v3",
    read_config=_read_config,
    layers=_layers,
    layer_tensors=biased_experts.layer_tensors,
    mlp_size_keys=biased_experts.MLP_SIZE_KEYS,
)
