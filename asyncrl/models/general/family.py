"""On the general route a model is its own family, which its `Architecture.details` describe."""

from dataclasses import dataclass
from typing import Any

from asyncrl.models.architecture import GENERAL, PACKED, Architecture
from asyncrl.models.families.shared import llama_style
from asyncrl.models.family import EMBEDDING, OUTPUT, Family, Layer, Split, TensorRule, TensorRules


@dataclass(frozen=True)
class GeneralLayer(Layer):
    kind: int = 0  # This is the place of the layer's tensors in `details["kinds"]`.


def attention_of(model: Architecture) -> str:
    """Name the attention that passed the parity check, as transformers knows it."""
    return model.details.get("attention", PACKED)


def general_family(model: Architecture) -> Family:
    return Family(
        name=GENERAL,
        read_config=_read_config,
        layers=_layers,
        outer_tensors=_outer_tensors,
        layer_tensors=_layer_tensors,
        layer_prefix=model.details["layer_prefix"],
        pair_flops=llama_style.pair_flops,
        cached_numbers=llama_style.cached_numbers,
        mlp_size_keys=(),
        shares_prefixes=attention_of(model) == PACKED,
    )


def _read_config(hf_config: Any) -> Architecture:
    from asyncrl.models.general.describe import describe  # It imports transformers.

    return describe(hf_config)


def _layers(model: Architecture) -> list[Layer]:
    has_experts = [
        model.experts and any(".experts." in name for name in kind)
        for kind in model.details["kinds"]
    ]
    return [
        GeneralLayer(model.mlp_size, "softmax" if has_experts[kind] else None, kind=kind)
        for kind in model.details["layer_kinds"]
    ]


def _outer_tensors(model: Architecture) -> TensorRules:
    details = model.details
    rules = {name: TensorRule({name: tuple(shape)}) for name, shape in details["outer"].items()}
    rules[EMBEDDING] = rules.pop(details["embedding"])
    (shape,) = rules.pop(details["output"], rules[EMBEDDING]).shapes.values()
    if not model.tied_embeddings:
        rules[OUTPUT] = TensorRule({details["output"]: shape})
    return rules


def _layer_tensors(model: Architecture, layer: Layer) -> TensorRules:
    """Nothing is split here. The kind of split tells the estimates what a tensor is for."""
    assert isinstance(layer, GeneralLayer)

    def split_of(name: str) -> Split:
        return "experts" if layer.router and ".experts." in name else "rows"

    shapes = model.details["kinds"][layer.kind]
    in_float32 = tuple(model.details["float32"])
    return {
        name: TensorRule({name: tuple(x)}, split_of(name), is_float32=name.endswith(in_float32))
        for name, x in shapes.items()
    }
