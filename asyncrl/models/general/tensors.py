"""This module finds where each tensor of a model's files lies in the model that transformers built.

transformers renames tensors and fuses experts as it loads them. Its way back is run here on tensors
without data and with copying turned off, so each result is a view whose strides say where it lies.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from asyncrl.errors import ConfigError
from asyncrl.models.family import TensorRule, TensorRules


class _WithoutCopies(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func in (Tensor.contiguous, Tensor.clone)
        return args[0] if is_copy else func(*args, **kwargs or {})


def own_tensors(module: Any) -> dict[str, Tensor]:
    """Return the parameters and the stored buffers. Of tied ones, only the first is named."""
    tensors = module.state_dict(keep_vars=True)
    return {name: x for name, x in tensors.items() if name not in module.all_tied_weights_keys}


def tensor_rules(module: Any) -> TensorRules:
    """Return, for each of `own_tensors`, the tensors of the files that it holds."""
    tensors = own_tensors(module)
    empty = {name: torch.empty(x.shape, device="meta") for name, x in tensors.items()}
    module._weight_conversions = _published_conversions(module)
    with _WithoutCopies():
        in_files = revert_weight_conversion(module, dict(empty))
    owners = {id(tensor): name for name, tensor in empty.items()}
    parts: dict[str | None, dict[str, Tensor]] = {name: {} for name in tensors}
    for name, view in in_files.items():
        # These were published transposed. transformers tells that by their shape, unless square.
        is_turned = module.config.model_type == "qwen3_vl_moe" and ".experts." in name
        if is_turned and view.shape == empty[name].shape != view.mT.shape:
            view = view.mT
        owner = owners.get(id(view if view._base is None else view._base))
        parts.setdefault(owner, {})[name] = view
    rules = {}
    for name, tensor in tensors.items():
        views = parts[name].values()
        if sum(view.numel() for view in views) != tensor.numel():
            raise ConfigError(
                f"model.path: transformers cuts up or reorders stored tensors to make the model's "
                f"{name}, which is not supported."
            )
        rules[name] = TensorRule(
            {part: tuple(view.shape) for part, view in parts[name].items()},
            is_buffer=not isinstance(tensor, torch.nn.Parameter),
            views=tuple((view.stride(), int(view.storage_offset())) for view in views),
        )
    return rules


def _published_conversions(module: Any) -> list[Any]:
    """Most changes of a prefix only let a part be loaded alone. SigLIP's is in published files."""
    return [
        each
        for each in get_model_conversion_mapping(module, add_legacy=False)
        if not isinstance(each, PrefixChange) or each.prefix_to_remove == "vision_model"
    ]


def is_stored_as_it_is(rule: TensorRule, tensor: Tensor) -> bool:
    """Say whether a tensor is one tensor of the files, neither fused nor transposed."""
    return rule.views == ((tensor.stride(), 0),)


def views_by_file_name(module: Any) -> dict[str, Tensor]:
    """Return views of the model's tensors, with the names and shapes that they have in files."""
    tensors = own_tensors(module)
    return {
        part: view
        for name, rule in tensor_rules(module).items()
        for part, view in zip(rule.shapes, rule.views_of(tensors[name].detach()), strict=True)
    }
