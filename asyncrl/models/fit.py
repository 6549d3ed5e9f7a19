"""This module checks that a folder's tensors are the model's: none missing, and none left over."""

import re
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import (
    Architecture,
    embedding_name,
    family_of,
    first_misfit,
    output_name,
    tensor_shapes,
)
from asyncrl.models.folder import ADAPTER_WEIGHTS, StoredWeights, stored_tensors
from asyncrl.models.tensors import TensorOrigin, are_equal, find_tensors

FLOATS = ("F16", "BF16", "F32", "F64")
# Older releases of transformers stored these, and all compute them from the config.
# The last are the causal masks of GPT-2 and its kin.
DERIVED_BUFFERS = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\.(attn|attention)\.(masked_)?bias$"
)
NAMES_SHOWN = 4


def check_fit(origins: dict[str, TensorOrigin], model: Architecture) -> None:
    """Raise `ConfigError` if a tensor that the model needs is missing, or has another shape."""
    if misfit := first_misfit({name: origin.shape for name, origin in origins.items()}, model):
        raise ConfigError(f"model.path: the weights do not fit the model's config: {misfit}.")


def check_storage(weights: StoredWeights, model: Architecture) -> None:
    """Raise `ConfigError` for a quantized weight, and for a name that two of the files hold."""
    stored, needed = stored_tensors(weights.paths), tensor_shapes(model)
    for tensor in stored:
        if tensor.dtype not in FLOATS and (tensor.name in needed or "weight" in tensor.name):
            raise ConfigError(
                f"model.path: {tensor.name} is stored as {tensor.dtype}, and quantized weights "
                "are not supported."
            )
    for name, count in Counter(tensor.name for tensor in stored).items():
        if count > 1:
            files = " and ".join(tensor.file.name for tensor in stored if tensor.name == name)
            raise ConfigError(f"model.path: {name} is stored more than once, in {files}.")


def has_own_head(weights: StoredWeights, model: Architecture) -> bool:
    """Say whether the weights give an output matrix that differs from their embedding."""
    origins = find_tensors(weights, model)
    embedding, head = origins.get(embedding_name(model)), origins.get(output_name(model))
    return embedding is not None and head is not None and not are_equal(embedding, head)


def unused_tensors(
    origins: dict[str, TensorOrigin], model: Architecture, drops_layers: bool
) -> list[str]:
    """Name the stored tensors for which the model has no place, apart from harmless ones."""
    untied = replace(model, tied_embeddings=False)  # `has_own_head` looks after a tied head.
    left = origins.keys() - tensor_shapes(untied).keys()
    in_layer = re.escape(family_of(model).layer_prefix).replace(r"\{\}", r"(\d+)")

    def is_harmless(name: str) -> bool:
        layer = re.match(in_layer, name) or re.match(in_layer, f"model.{name}")
        is_dropped = drops_layers and layer is not None and int(layer[1]) >= model.layers
        return is_dropped or re.search(DERIVED_BUFFERS, name) is not None

    return sorted({origins[name].stored.name for name in left if not is_harmless(name)})


def draft_tensors(unused: list[str]) -> list[str]:
    """Pick the tensors of multi-token prediction, which only drafts for speculative decoding.

    Qwen names them mtp.*. DeepSeek and GLM store them as one more layer, which has an eh_proj.
    """
    ends = (name.partition("eh_proj.") for name in unused)
    prefixes = ("mtp.", *(prefix for prefix, found, _ in ends if found and prefix))
    return [name for name in unused if name.startswith(prefixes)]


def unused_files(weights: StoredWeights) -> list[str]:
    """Name the safetensors files that lie beside the weights, and are not read."""
    used = {*weights.paths, *([Path(weights.adapter, ADAPTER_WEIGHTS)] if weights.adapter else [])}
    return sorted(file.name for file in set(Path(weights.folder).glob("*.safetensors")) - used)


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
