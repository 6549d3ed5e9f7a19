"""Most families share Llama's config keys, its tensor names and its grouped-query attention."""

import math
from typing import Any

from msgspec import structs

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture
from asyncrl.models.families.shared import latent_attention, linear_attention, rope
from asyncrl.models.family import EMBEDDING, FINAL_NORM, OUTPUT, Layer, TensorRule, TensorRules


def refuse(features: dict[str, Any]) -> None:
    """Raise `ConfigError` for the first of these features whose value says that it is used."""
    for feature, is_used in features.items():
        if is_used:
            raise ConfigError(f"model.path: the model uses {feature}, which is not supported.")


def read_config(hf_config: Any) -> Architecture:
    """Read a dense model, and refuse what the learner would not compute as transformers does."""
    refuse(
        {
            "partial rotary embeddings": rope.rotated_share(hf_config) != 1.0,
            "attention_bias": getattr(hf_config, "attention_bias", False),
        }
    )
    return read_common_keys(hf_config, hf_config.intermediate_size)


def read_common_keys(hf_config: Any, mlp_size: int) -> Architecture:
    """Read a model whose family has dealt with `attention_bias`, and may rotate part of a head."""
    refuse(
        {
            **rope.unsupported_features(hf_config),
            f"the activation {hf_config.hidden_act}": hf_config.hidden_act != "silu",
            "mlp_bias": getattr(hf_config, "mlp_bias", False),
            "attention that is not causal": getattr(hf_config, "is_causal", True) is False,
            "quantized weights": getattr(hf_config, "quantization_config", None),
        }
    )
    heads = hf_config.num_attention_heads
    model = Architecture(
        family=hf_config.model_type,
        layers=hf_config.num_hidden_layers,
        hidden_size=hf_config.hidden_size,
        mlp_size=mlp_size,
        heads=heads,
        kv_heads=hf_config.num_key_value_heads,
        head_size=getattr(hf_config, "head_dim", None) or hf_config.hidden_size // heads,
        vocab_size=hf_config.vocab_size,
        context_length=_context_length(hf_config),
        norm_eps=hf_config.rms_norm_eps,
        tied_embeddings=hf_config.tie_word_embeddings,
        pad_token=hf_config.pad_token_id,
        **rope.architecture_fields(hf_config),
    )
    rotary_size = int(model.head_size * rope.rotated_share(hf_config))
    refuse({f"a rotary size of {rotary_size}": rotary_size < 2 or rotary_size % 2})
    if model.rope_frequencies or rotary_size == model.head_size:
        return model
    frequencies = rope.plain_frequencies(model.rope_theta, rotary_size)
    return structs.replace(model, rope_frequencies=frequencies)


def outer_tensors(model: Architecture) -> TensorRules:
    """Describe the embedding, the final norm, and the output matrix unless it is tied."""
    table = (model.vocab_size, model.hidden_size)
    rules = {
        EMBEDDING: TensorRule({"model.embed_tokens.weight": table}, "vocabulary"),
        FINAL_NORM: TensorRule({"model.norm.weight": (model.hidden_size,)}),
    }
    if not model.tied_embeddings:
        rules[OUTPUT] = TensorRule({"lm_head.weight": table}, "vocabulary")
    return rules


def layer_tensors(model: Architecture, layer: Layer) -> TensorRules:
    """Describe a layer's two norms, its attention, and its MLP or its experts."""
    norm = (model.hidden_size,)
    return {
        "input_layernorm.weight": TensorRule({"input_layernorm.weight": norm}),
        "pre_mlp_layernorm.weight": TensorRule({"post_attention_layernorm.weight": norm}),
        **{f"self_attention.{name}": x for name, x in _attention_tensors(model, layer).items()},
        **(_expert_tensors(model, layer) if layer.router else mlp_tensors(model, layer.mlp_size)),
    }


def mlp_tensors(
    model: Architecture, size: int, ours: str = "mlp", theirs: str = "mlp", is_routed: bool = False
) -> TensorRules:
    """Describe a dense MLP or an expert, which has these names in the learner and in files."""
    widening = (size, model.hidden_size)
    return {
        f"{ours}.linear_fc1.weight": TensorRule(
            {f"{theirs}.gate_proj.weight": widening, f"{theirs}.up_proj.weight": widening},
            "experts" if is_routed else "rows",
        ),
        f"{ours}.linear_fc2.weight": TensorRule(
            {f"{theirs}.down_proj.weight": widening[::-1]}, "experts" if is_routed else "columns"
        ),
    }


def pair_flops(model: Architecture, layer: Layer) -> int:
    """Each head multiplies one token's query with the other's key, and then weighs its value."""
    value_size = layer.latent.value_size if layer.latent else model.head_size
    return 0 if layer.linear else 2 * model.heads * (model.head_size + value_size)


def cached_numbers(model: Architecture, layer: Layer, ranks: int) -> int:
    """A rank caches a key and a value for each of its key-value heads, and has at least one."""
    if layer.latent:  # Every rank caches the whole latent vector, and the key's rotated part.
        return layer.latent.key_value_rank + layer.latent.rotary_size
    return 0 if layer.linear else 2 * math.ceil(model.kv_heads / ranks) * model.head_size


def _context_length(hf_config: Any) -> int:
    """The context is no longer than a sliding window, inside which attention is the plain kind."""
    layer_types = getattr(hf_config, "layer_types", None) or ["sliding_attention"]
    window = getattr(hf_config, "sliding_window", None)
    if window and "sliding_attention" in layer_types:
        return min(window, rope.longest_context(hf_config))
    return rope.longest_context(hf_config)


def _attention_tensors(model: Architecture, layer: Layer) -> TensorRules:
    if layer.latent:
        return latent_attention.tensors(model, layer.latent)
    if layer.linear:
        return linear_attention.tensors(model, layer.linear)
    hidden, head = model.hidden_size, model.head_size
    outputs, keys = model.heads * head, model.kv_heads * head
    rows = {"q": 2 * outputs if layer.gates_attention else outputs, "k": keys, "v": keys}
    # Megatron fuses by key head: the queries that share it, then its key, then its value.
    by_key_head = tuple(count // model.kv_heads for count in rows.values())
    weights = {f"self_attn.{part}_proj.weight": (count, hidden) for part, count in rows.items()}
    rules = {
        "linear_proj.weight": TensorRule({"self_attn.o_proj.weight": (hidden, outputs)}, "columns"),
        "linear_qkv.weight": TensorRule(weights, "rows", by_key_head),
    }
    if layer.qkv_bias:
        biases = {f"self_attn.{part}_proj.bias": (count,) for part, count in rows.items()}
        rules["linear_qkv.bias"] = TensorRule(biases, "rows", by_key_head)
    if layer.qk_norm:
        rules["q_layernorm.weight"] = TensorRule({"self_attn.q_norm.weight": (head,)})
        rules["k_layernorm.weight"] = TensorRule({"self_attn.k_norm.weight": (head,)})
    return rules


def _expert_tensors(model: Architecture, layer: Layer) -> TensorRules:
    gate = TensorRule({"mlp.gate.weight": (model.experts, model.hidden_size)})
    rules = {"mlp.router.weight": gate}
    for expert in range(model.experts):
        ours, theirs = f"mlp.experts.local_experts.{expert}", f"mlp.experts.{expert}"
        rules |= mlp_tensors(model, layer.mlp_size, ours, theirs, is_routed=True)
    return rules
