"""transformers loads a tensor under several names, from its several releases. So does asyncrl."""

from collections.abc import Iterable

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from asyncrl.models.architecture import Architecture, output_name, tensor_shapes
from asyncrl.models.general.build import build, config_of


def aliases_among(names: Iterable[str], model: Architecture) -> dict[str, str]:
    """Map each of these names that transformers takes for one of the model's to that one."""
    needed = [*tensor_shapes(model), output_name(model)]
    if not (others := set(names).difference(needed)):
        return {}
    module = build(config_of(model), torch.float32, "meta", "eager")
    renamings = [x for x in get_model_conversion_mapping(module) if isinstance(x, WeightRenaming)]
    tensors = module.state_dict()

    def as_loaded(name: str) -> str:
        if name in tensors:
            return name
        return rename_source_key(name, renamings, [], module.base_model_prefix, tensors)[0]

    ours = {as_loaded(name): name for name in needed}
    return {name: ours[as_loaded(name)] for name in sorted(others) if as_loaded(name) in ours}
