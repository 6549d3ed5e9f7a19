"""Qwen3 is Llama with a norm on each head's query and key."""

from dataclasses import replace

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.family import Layer


def _layers(model: Architecture) -> list[Layer]:
    return [Layer(model.mlp_size, qk_norm=True)] * model.layers


FAMILY = replace(llama.FAMILY, name="qwen3", layers=_layers)
