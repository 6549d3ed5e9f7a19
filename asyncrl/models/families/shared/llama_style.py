"""Most families share Llama's config keys, its tensor names and its grouped-query attention."""

import math
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture
from asyncrl.models.families.shared import rope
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
            **rope.unsupported_features(hf_config),
            f"the activation {hf_config.hidden_act}": hf_config.hidden_act != "silu",
            "attention_bias": getattr(hf_config, "attention_bias", False),
            "mlp_bias": getattr(hf_config, "mlp_bias", False),
            "attention that is not causal": getattr(hf_config, "is_causal", True) is False,
            "quantized weights": getattr(hf_config, "quantization_config", None),
        }
    )
    heads = hf_config.num_attention_heads
    return Architecture(
        family=hf_config.model_type,
        layers=hf_config.num_hidden_layers,
        hidden_size=hf_config.hidden_size,
        mlp_size=hf_config.intermediate_size,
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
        **_attention_tensors(model, layer),
        **(_expert_tensors(model, layer) if layer.router else _mlp_tensors(model, layer)),
    }


def pair_flops(model: Architecture, layer: Layer) -> int:
    """Each head multiplies one token's query with the other's key, and then weighs its value."""
    return 4 * model.heads * model.head_size


def cached_numbers(model: Architecture, layer: Layer, ranks: int) -> int:
    """A rank caches a key and a value for each of its key-value heads, and has at least one."""
    return 2 * math.ceil(model.kv_heads / ranks) * model.head_size


def _context_length(hf_config: Any) -> int:
    """The context is no longer than a sliding window, inside which attention is the plain kind."""
    layer_types = getattr(hf_config, "layer_types", None) or ["sliding_attention"]
    window = getattr(hf_config, "sliding_window", None)
    if window and "sliding_attention" in layer_types:
        return min(window, rope.longest_context(hf_config))
    return rope.longest_context(hf_config)


def _attention_tensors(model: Architecture, layer: Layer) -> TensorRules:
    hidden, head = model.hidden_size, model.head_size
    rows = {"q": model.heads * head, "k": model.kv_heads * head, "v": model.kv_heads * head}
    # Megatron fuses by key head: the queries that share it, then its key, then its value.
    by_key_head = tuple(count // model.kv_heads for count in rows.values())
    weights = {f"self_attn.{part}_proj.weight": (count, hidden) for part, count in rows.items()}
    rules = {
        "linear_proj.weight": TensorRule(
            {"self_attn.o_proj.weight": (hidden, rows["q"])}, "columns"
        ),
        "linear_qkv.weight": TensorRule(weights, "rows", by_key_head),
    }
    if layer.qkv_bias:
        biases = {f"self_attn.{part}_proj.bias": (count,) for part, count in rows.items()}
        rules["linear_qkv.bias"] = TensorRule(biases, "rows", by_key_head)
    if layer.qk_norm:
        rules["q_layernorm.weight"] = TensorRule({"self_attn.q_norm.weight": (head,)})
        rules["k_layernorm.weight"] = TensorRule({"self_attn.k_norm.weight": (head,)})
    return {f"self_attention.{name}": rule for name, rule in rules.items()}


def _mlp_tensors(model: Architecture, layer: Layer, expert: int | None = None) -> TensorRules:
    """Describe the layer's dense MLP, or else the expert that has this number."""
    is_dense, widening = expert is None, (layer.mlp_size, model.hidden_size)
    ours = "mlp" if is_dense else f"mlp.experts.local_experts.{expert}"
    theirs = "mlp" if is_dense else f"mlp.experts.{expert}"
    return {
        f"{ours}.linear_fc1.weight": TensorRule(
            {f"{theirs}.gate_proj.weight": widening, f"{theirs}.up_proj.weight": widening},
            "rows" if is_dense else "experts",
        ),
        f"{ours}.linear_fc2.weight": TensorRule(
            {f"{theirs}.down_proj.weight": widening[::-1]}, "columns" if is_dense else "experts"
        ),
    }


def _expert_tensors(model: Architecture, layer: Layer) -> TensorRules:
    gate = TensorRule({"mlp.gate.weight": (model.experts, model.hidden_size)})
    rules = {"mlp.router.weight": gate}
    for expert in range(model.experts):
        rules |= _mlp_tensors(model, layer, expert)
    return rules
