"""This is Qwen3.5 without its vision tower, with routed experts and a gated shared one."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.families.shared import llama_style, qwen3_5_style
from asyncrl.models.family import Layer, TensorRule, TensorRules


def _read_config(hf_config: Any) -> Architecture:
    shared_size = hf_config.shared_expert_intermediate_size
    llama_style.refuse(
        {
            "dense layers among its experts": getattr(hf_config, "mlp_only_layers", None),
            "experts whose weights do not sum to 1": not getattr(hf_config, "norm_topk_prob", True),
            "no shared expert": not shared_size,
        }
    )
    model = qwen3_5_style.read_config(hf_config, hf_config.moe_intermediate_size)
    return structs.replace(
        model,
        experts=hf_config.num_experts,
        experts_per_token=hf_config.num_experts_per_tok,
        normalizes_experts=True,
        details=model.details | {"shared_size": shared_size},
    )


def _layers(model: Architecture) -> list[Layer]:
    size = model.details["shared_size"]
    return qwen3_5_style.layers(
        model, router="normalized_softmax", shared_size=size, gates_shared=True
    )


def _layer_tensors(model: Architecture, layer: Layer) -> TensorRules:
    gate = TensorRule({"mlp.shared_expert_gate.weight": (1, model.hidden_size)})
    return {
        **llama_style.layer_tensors(model, layer),
        **llama_style.mlp_tensors(
            model, layer.shared_size, "mlp.shared_experts", "mlp.shared_expert"
        ),
        "mlp.shared_experts.gate_weight": gate,
    }


FAMILY = replace(
    llama.FAMILY,
    name="qwen3_5_moe_text",
    read_config=_read_config,
    layers=_layers,
    layer_tensors=_layer_tensors,
    mlp_size_keys=("moe_intermediate_size", "shared_expert_intermediate_size"),
)
