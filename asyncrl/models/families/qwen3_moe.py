"""Qwen3-MoE has Qwen3's attention, and experts in every layer."""

from dataclasses import replace
from typing import Any

import msgspec

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.families.shared import llama_style
from asyncrl.models.family import Layer, Router


def _read_config(hf_config: Any) -> Architecture:
    model = llama_style.read_config(hf_config)
    has_dense_layers = hf_config.mlp_only_layers or hf_config.decoder_sparse_step != 1
    llama_style.refuse({"dense layers among its experts": has_dense_layers})
    return msgspec.structs.replace(
        model,
        mlp_size=hf_config.moe_intermediate_size,
        experts=hf_config.num_experts,
        experts_per_token=hf_config.num_experts_per_tok,
        normalizes_experts=hf_config.norm_topk_prob,
    )


def _layers(model: Architecture) -> list[Layer]:
    router: Router = "normalized_softmax" if model.normalizes_experts else "softmax"
    return [Layer(model.mlp_size, router if model.experts else None, qk_norm=True)] * model.layers


FAMILY = replace(
    llama.FAMILY,
    name="qwen3_moe",
    read_config=_read_config,
    layers=_layers,
    mlp_size_keys=("moe_intermediate_size",),
)
