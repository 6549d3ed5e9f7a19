"""Llama has dense layers that are all alike. Other families start from its record."""

from asyncrl.models.architecture import Architecture
from asyncrl.models.families.shared import llama_style
from asyncrl.models.family import Family, Layer


def _layers(model: Architecture) -> list[Layer]:
    return [Layer(model.mlp_size)] * model.layers


FAMILY = Family(
    name="llama",
    read_config=llama_style.read_config,
    layers=_layers,
    outer_tensors=llama_style.outer_tensors,
    layer_tensors=llama_style.layer_tensors,
    layer_prefix="model.layers.{}.",
    pair_flops=llama_style.pair_flops,
    cached_numbers=llama_style.cached_numbers,
    mlp_size_keys=("intermediate_size",),
)
