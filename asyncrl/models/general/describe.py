"""This module makes the `Architecture` of any causal model, from the model built without data."""

import json
from typing import Any

import torch

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import GENERAL, Architecture
from asyncrl.models.config_file import has_vision_tower
from asyncrl.models.families.shared.rope import longest_context
from asyncrl.models.general.build import (
    adaptable_layers,
    build,
    decoder_layers,
    float32_suffixes,
    vocabulary_of,
)
from asyncrl.models.general.tensors import own_tensors, tensor_rules

UNLIMITED_CONTEXT = 2**20  # A recurrent model's config states no limit.


def describe(hf_config: Any) -> Architecture:
    """Describe a model. Its sizes serve only estimates, so those that it lacks get a default."""
    if getattr(hf_config, "quantization_config", None):
        raise ConfigError("model.path: the model uses quantized weights, which is not supported.")
    module = build(hf_config, torch.float32, "meta", "eager")
    text = hf_config.get_text_config()

    def size(*names: str, default: Any = 0) -> Any:
        # A size that differs between layers cannot be read as an attribute.
        values = (vars(text).get(text.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int | float)), default)

    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear) or not hasattr(embedding, "weight"):
        raise ConfigError("model.path: the model's embedding or output layer is not one matrix.")
    heads = size("num_attention_heads", default=1)
    details = _tensors_of(module)
    experts = size("num_local_experts", "num_experts", "n_routed_experts")
    return Architecture(
        family=GENERAL,
        layers=len(details["layer_kinds"]),
        hidden_size=head.in_features,
        mlp_size=size("moe_intermediate_size", "intermediate_size", default=4 * head.in_features),
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_size=size("qk_head_dim", "head_dim", default=head.in_features // heads),
        vocab_size=vocabulary_of(module),
        context_length=_context_length(text, size("max_position_embeddings")),
        norm_eps=size("rms_norm_eps", default=0.0),
        rope_theta=0.0,
        tied_embeddings=head.weight is embedding.weight,
        pad_token=None,
        experts=experts,
        experts_per_token=size("num_experts_per_tok", default=1) if experts else 0,
        details=details,
        image_token=getattr(hf_config, "image_token_id", None)
        if has_vision_tower(hf_config)
        else None,
        hf_config=json.dumps(hf_config.to_dict(), default=str),
    )


def _context_length(text: Any, stated: int) -> int:
    """Beyond its original length, LongRoPE makes a token's result depend on later tokens."""
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return longest_context(text)
    return stated if stated > 0 else UNLIMITED_CONTEXT


def _tensors_of(module: Any) -> dict[str, Any]:
    """List the tensors of the files. Layers that are alike are listed once."""
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    is_tied, head_name = head.weight is embedding.weight, _name_of(module, head)
    rules = tensor_rules(module)
    names = {id(tensor): name for name, tensor in own_tensors(module).items()}
    shapes = {name: list(shape) for x in rules.values() for name, shape in x.shapes.items()}
    list_name, layers = decoder_layers(module)
    first = [x for name in rules if name.startswith(f"{list_name}.0.") for x in rules[name].shapes]
    prefix = first[0].partition(".0.")[0] + ".{}."
    outer, kinds, layer_kinds = dict(shapes), [], []
    for start in map(prefix.format, range(len(layers))):
        kind = {x.removeprefix(start): outer.pop(x) for x in list(outer) if x.startswith(start)}
        if kind not in kinds:
            kinds.append(kind)
        layer_kinds.append(kinds.index(kind))
    (embedding_name,) = rules[names[id(embedding.weight)]].shapes
    (output_name,) = [f"{head_name}.weight"] if is_tied else rules[names[id(head.weight)]].shapes
    return {
        "embedding": embedding_name,
        "output": output_name,
        "outer": outer,
        "layer_prefix": prefix,
        "kinds": kinds,
        "layer_kinds": layer_kinds,
        "float32": list(float32_suffixes(module)),
        "takes_adapters": bool(adaptable_layers(module, rules)),
    }


def _name_of(module: Any, part: torch.nn.Module) -> str:
    return next(name for name, each in module.named_modules() if each is part)
