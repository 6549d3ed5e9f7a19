"""Xyz starts with dense layers of several sizes, and goes on with experts and a biased router."""

from dataclasses import replace

import msgspec

from asyncrl.models.families import llama
from asyncrl.models.families.shared import llama_style
from asyncrl.models.family import Layer, TensorRule


def _read_config(hf_config):
    return msgspec.structs.replace(
        llama_style.read_config(hf_config),
        mlp_size=hf_config.moe_intermediate_size,
        experts=hf_config.num_experts,
        experts_per_token=hf_config.num_experts_per_tok,
        details={"dense_sizes": hf_config.dense_sizes},
    )


def _layers(model):
    dense = [Layer(size, qkv_bias=True) for size in model.details["dense_sizes"]]
    sparse = Layer(model.mlp_size, "biased_sigmoid", qk_norm=True)
    return dense + [sparse] * (model.layers - len(dense))


def _layer_tensors(model, layer):
    rules = llama_style.layer_tensors(model, layer)
    if layer.router:
        bias = {"mlp.gate.choice_bias": (model.experts,)}
        rules["mlp.router.expert_bias"] = TensorRule(bias, is_buffer=True)
    return rules


FAMILY = replace(
    llama.FAMILY,
    name="xyz",
    read_config=_read_config,
    layers=_layers,
    layer_tensors=_layer_tensors,
    mlp_size_keys=("moe_intermediate_size",),
)
