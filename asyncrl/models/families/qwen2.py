"""Qwen2 and Qwen2.5 are Llama with a bias on the queries, the keys and the values."""

from dataclasses import replace

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.family import Layer


def _layers(model: Architecture) -> list[Layer]:
    return [Layer(model.mlp_size, qkv_bias=True)] * model.layers


FAMILY = replace(llama.FAMILY, name="qwen2", layers=_layers)
