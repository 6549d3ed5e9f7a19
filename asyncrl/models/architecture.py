"""A model's shape is kept in plain numbers, so that the learner needs no transformers.

The functions here put those numbers together with what the model's family says.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from asyncrl.errors import ConfigError
from asyncrl.models.families import all_families
from asyncrl.models.family import EMBEDDING, OUTPUT, Family, Layer, TensorRules

GENERAL = "transformers"  # This stands for the family of every model on the general route.
PACKED = "asyncrl"  # transformers knows our attention over packs by this name.


class Architecture(Struct, frozen=True, omit_defaults=True):
    """An architecture holds the numbers that tell one model of a family from another.

    A run's folder stores it, and resumes only with an equal one. So a new field needs a default,
    and existing families must leave it at that.
    """

    family: str
    layers: int
    hidden_size: int
    mlp_size: int  # With experts, this is one expert's. `layers_of` gives each layer's own.
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    norm_eps: float
    rope_theta: float
    tied_embeddings: bool
    pad_token: int | None
    experts: int = 0  # Each layer that has a router has so many.
    experts_per_token: int = 0
    normalizes_experts: bool = False  # The chosen experts' weights sum to 1.
    # The config gives this, and the next two fields follow from it.
    rope_scaling: dict[str, Any] | None = None
    rope_frequencies: list[float] | None = None  # They may cover only a part of each head.
    rope_gain: float = 1.0  # It multiplies the rotated part of the queries and the keys.
    details: dict[str, Any] = {}  # A family keeps here, as JSON values, what only it reads.
    image_token: int | None = None  # A model with a vision tower has this placeholder id.
    # This JSON is the whole config, which only `learner.layers=transformers` needs.
    hf_config: str = ""


def architecture_of(hf_config: Any) -> Architecture:
    """Read a config, and refuse what the learner would compute differently from transformers."""
    return all_families()[hf_config.model_type].read_config(hf_config)


def family_of(model: Architecture) -> Family:
    if model.family == GENERAL:
        from asyncrl.models.general.family import general_family

        return general_family(model)
    return all_families()[model.family]


def layers_of(model: Architecture) -> list[Layer]:
    """Describe each of the model's layers, in their order."""
    return family_of(model).layers(model)


def layer_rules(model: Architecture, index: int) -> TensorRules:
    """Describe one layer's tensors, with the whole names that they have in Hugging Face files."""
    family = family_of(model)
    rules = family.layer_tensors(model, family.layers(model)[index])
    prefix = family.layer_prefix.format(index)
    return {name: rule.with_prefix(prefix) for name, rule in rules.items()}


def tensor_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the shape of every parameter and buffer of the model, by its Hugging Face name."""
    family, layers = family_of(model), layers_of(model)
    shapes = _shapes_in(family.outer_tensors(model))
    by_kind = {layer: _shapes_in(family.layer_tensors(model, layer)) for layer in set(layers)}
    for index, layer in enumerate(layers):
        prefix = family.layer_prefix.format(index)
        shapes |= {prefix + name: shape for name, shape in by_kind[layer].items()}
    return shapes


def float32_names(model: Architecture) -> frozenset[str]:
    """Name the tensors that are published and exported in float32, whatever the others' dtype."""
    family, layers = family_of(model), layers_of(model)

    def names_in(rules: TensorRules) -> list[str]:
        return [name for rule in rules.values() if rule.is_float32 for name in rule.shapes]

    by_kind = {layer: names_in(family.layer_tensors(model, layer)) for layer in set(layers)}
    names = names_in(family.outer_tensors(model))
    for index, layer in enumerate(layers):
        names += [family.layer_prefix.format(index) + name for name in by_kind[layer]]
    return frozenset(names)


def embedding_name(model: Architecture) -> str:
    """Return the Hugging Face name of the token embedding."""
    (name,) = family_of(model).outer_tensors(model)[EMBEDDING].shapes
    return name


def output_name(model: Architecture) -> str:
    """Return the Hugging Face name that the output matrix has unless it is tied."""
    untied = structs.replace(model, tied_embeddings=False)
    (name,) = family_of(model).outer_tensors(untied)[OUTPUT].shapes
    return name


def weight_bytes(model: Architecture, dtype: str) -> int:
    """Return the size of all the model's tensors in that dtype."""
    return sum(map(math.prod, tensor_shapes(model).values())) * bytes_per_number(dtype)


def cache_bytes_per_token(model: Architecture, dtype: str, ranks: int) -> int:
    """Return what one token takes in the cache of each of a replica's tensor-parallel ranks."""
    cached_numbers = family_of(model).cached_numbers
    return sum(
        cached_numbers(model, layer, ranks) for layer in layers_of(model)
    ) * bytes_per_number(dtype)


def state_bytes_per_sequence(model: Architecture, dtype: str, ranks: int) -> int:
    """Return what linear attention keeps for a sequence of any length, on each of those ranks."""
    shapes = [layer.linear for layer in layers_of(model) if layer.linear]
    recent_inputs = sum(sum(shape.channels) * (shape.kernel_size - 1) for shape in shapes)
    states = sum(shape.state_size for shape in shapes)
    return (recent_inputs * bytes_per_number(dtype) + states * bytes_per_number("float32")) // ranks


def first_misfit(shapes: Mapping[str, Sequence[int]], model: Architecture) -> str | None:
    """Describe a tensor that the model needs, and that is missing or has another shape."""
    for name, needed in tensor_shapes(model).items():
        if name not in shapes:
            return f"{name} is missing"
        if tuple(shapes[name]) != needed:
            return f"{name} has shape {tuple(shapes[name])} where the config needs {needed}"
    return None


def check_tensor_parallel(model: Architecture, setting: str, ranks: int) -> None:
    """Raise `ConfigError` unless so many ranks can split every layer for that setting's role."""
    parts = [(model.heads, "attention heads")]
    if not (setting.startswith("rollout") and ranks % model.kv_heads == 0):  # SGLang copies them.
        parts.append((model.kv_heads, "key-value heads"))
    for layer in layers_of(model):
        # The learner never splits an expert.
        if not (setting.startswith("learner") and layer.router):
            parts.append((layer.mlp_size, "MLP units"))
        parts.append((layer.shared_size, "units of a shared expert"))
        if layer.linear:
            parts.append((layer.linear.key_heads, "key heads of linear attention"))
    fitting = [n for n in range(1, model.heads + 1) if not any(count % n for count, _ in parts)]
    for count, name in parts:
        if count % ranks:
            raise ConfigError(
                f"{setting}={ranks} does not divide the model's {count} {name}. "
                f"This model can take: {', '.join(map(str, fitting))}."
            )


def _shapes_in(rules: TensorRules) -> dict[str, tuple[int, ...]]:
    return {name: shape for rule in rules.values() for name, shape in rule.shapes.items()}


def bytes_per_number(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
