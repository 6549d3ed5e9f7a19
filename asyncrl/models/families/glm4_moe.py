"""GLM-4.5 rotates a part of each head, and has DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.families.shared import biased_experts
from asyncrl.models.family import Layer


def _read_config(hf_config: Any) -> Architecture:
    attention = {"qkv_bias": hf_config.attention_bias, "qk_norm": hf_config.use_qk_norm}
    return biased_experts.read_config(hf_config, attention=attention)


def _layers(model: Architecture) -> list[Layer]:
    return biased_experts.layers(model, **model.details["attention"])


FAMILY = replace(
    llama.FAMILY,
    name="glm4_moe",
    read_config=_read_config,
    layers=_layers,
    layer_tensors=biased_experts.layer_tensors,
    mlp_size_keys=biased_experts.MLP_SIZE_KEYS,
)
