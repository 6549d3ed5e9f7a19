"""This module builds a model with transformers, and finds its parts."""

import copy
import json
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from asyncrl.models.architecture import PACKED, Architecture
from asyncrl.models.config_file import class_name_of, has_vision_tower
from asyncrl.models.family import TensorRules
from asyncrl.models.general import attention
from asyncrl.models.general.tensors import is_stored_as_it_is

QWEN3_5_FLOAT32 = ("linear_attn.A_log", "linear_attn.norm.weight")  # They were published so.


def config_of(model: Architecture) -> Any:
    """Return the config of a model that takes the general route."""
    hf_config = transformers.AutoConfig.for_model(**json.loads(model.hf_config))
    hf_config.tie_word_embeddings = model.tied_embeddings  # Its weights may have untied it.
    return hf_config


def build(hf_config: Any, dtype: torch.dtype, device: Any, implementation: str) -> Any:
    """Build a model without dropout, whose weights are still to be filled.

    `implementation` names the language model's attention. A vision tower keeps its own.
    """
    hf_config = copy.deepcopy(hf_config)  # transformers writes its choices into it.
    chosen: str | dict[str, str] = implementation
    if implementation == PACKED and "text_config" in hf_config.sub_configs:
        chosen = {"text_config": implementation}
    kind = getattr(transformers, class_name_of(hf_config))
    with no_init_weights(), torch.device(device):
        module = kind._from_config(hf_config, dtype=dtype, attn_implementation=chosen)
    module.tie_weights()
    if implementation == PACKED:
        attention.follow_packs_in_linear_attention(module)
    kept = float32_suffixes(module)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name.endswith(kept):
            tensor.data = tensor.data.float()
    return module.eval()


def float32_suffixes(module: Any) -> tuple[str, ...]:
    """Say how the names of the tensors end that stay in float32, such as a router's bias."""
    parts = tuple(module._keep_in_fp32_modules_strict or ())
    buffers = [name for name, _ in module.named_buffers() if name.endswith(parts)]
    is_qwen3_5 = module.config.model_type.startswith("qwen3_5")
    return (*sorted({name.rpartition(".")[2] for name in buffers}), *QWEN3_5_FLOAT32 * is_qwen3_5)


def decoder_layers(module: Any) -> tuple[str, torch.nn.ModuleList]:
    """Return the language model's list of layers, with its name."""
    inside = set((module.get_decoder() if module.config.sub_configs else module).modules())
    lists = [
        (name, each)
        for name, each in module.named_modules()
        if isinstance(each, torch.nn.ModuleList) and each in inside
    ]
    return max(lists, key=lambda entry: sum(x.numel() for x in entry[1].parameters()))


def vocabulary_of(module: Any) -> int:
    """Count the tokens that the model can both read and predict."""
    return min(
        len(module.get_input_embeddings().weight), module.get_output_embeddings().out_features
    )


def adaptable_layers(module: Any, rules: TensorRules) -> dict[str, torch.nn.Linear]:
    """LoRA adapts the linear layers inside the language model's layers, apart from routers."""
    start, layers = decoder_layers(module)
    return {
        name: linear
        for name, linear in layers.named_modules(prefix=start)
        if type(linear) is torch.nn.Linear
        and not name.endswith(("gate", "router"))
        and f"{name}.weight" in rules  # A weight that is tied to another has no rule.
        and is_stored_as_it_is(rules[f"{name}.weight"], linear.weight)
    }


def vision_tower(module: Any) -> torch.nn.Module | None:
    tower = module.get_encoder(modality="image") if has_vision_tower(module.config) else module
    return None if tower is module else tower
