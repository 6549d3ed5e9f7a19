"""The shape of a supported model, in plain numbers, so that the learner needs no transformers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from asyncrl.errors import ConfigError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # those that do not depend on the length
EMBEDDING = "model.embed_tokens.weight"


class Architecture(Struct, frozen=True, omit_defaults=True):
    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    norm_eps: float
    rope_theta: float
    tied_embeddings: bool
    pad_token: int | None
    experts: int = 0  # in each layer; `mlp_size` is then one expert's
    experts_per_token: int = 0
    normalizes_experts: bool = False  # the chosen ones' weights sum to 1
    rope_scaling: dict[str, Any] | None = None  # as the config has it; the next two follow from it
    rope_frequencies: list[float] | None = None
    rope_gain: float = 1.0  # on queries and on keys

    @property
    def qkv_bias(self) -> bool:
        return self.family == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.family.startswith("qwen3")


def architecture_of(hf_config: Any) -> Architecture:
    """Refuses whatever the learner would compute differently from transformers."""
    rope = hf_config.rope_parameters
    unsupported = {
        f"{rope['rope_type']} rope scaling": rope["rope_type"] not in ROPE_TYPES,
        "partial rotary embeddings": rope.get("partial_rotary_factor", 1.0) != 1.0,
        "dense layers among its experts": getattr(hf_config, "mlp_only_layers", None)
        or getattr(hf_config, "decoder_sparse_step", 1) != 1,
        f"the activation {hf_config.hidden_act}": hf_config.hidden_act != "silu",
        "attention_bias": getattr(hf_config, "attention_bias", False),
        "mlp_bias": getattr(hf_config, "mlp_bias", False),
        "quantized weights": getattr(hf_config, "quantization_config", None),
    }
    for feature, used in unsupported.items():
        if used:
            raise ConfigError(f"model.path: the model uses {feature}, which is not supported.")
    heads = hf_config.num_attention_heads
    return Architecture(
        family=hf_config.model_type,
        layers=hf_config.num_hidden_layers,
        hidden_size=hf_config.hidden_size,
        heads=heads,
        kv_heads=hf_config.num_key_value_heads,
        head_size=getattr(hf_config, "head_dim", None) or hf_config.hidden_size // heads,
        vocab_size=hf_config.vocab_size,
        context_length=_context_length(hf_config),
        norm_eps=hf_config.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        tied_embeddings=hf_config.tie_word_embeddings,
        pad_token=hf_config.pad_token_id,
        **_mlp(hf_config),
        **_scaled_rope(hf_config),
    )


def _context_length(hf_config: Any) -> int:
    """No longer than a sliding window, inside which attention is the plain kind."""
    layer_types = getattr(hf_config, "layer_types", None) or ["sliding_attention"]
    window = getattr(hf_config, "sliding_window", None)
    if window and "sliding_attention" in layer_types:
        return min(window, hf_config.max_position_embeddings)
    return hf_config.max_position_embeddings


def _mlp(hf_config: Any) -> dict[str, Any]:
    if hf_config.model_type != "qwen3_moe":
        return {"mlp_size": hf_config.intermediate_size}
    return {
        "mlp_size": hf_config.moe_intermediate_size,
        "experts": hf_config.num_experts,
        "experts_per_token": hf_config.num_experts_per_tok,
        "normalizes_experts": hf_config.norm_topk_prob,
    }


def _scaled_rope(hf_config: Any) -> dict[str, Any]:
    rope = hf_config.rope_parameters
    if rope["rope_type"] == "default":
        return {}
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config)
    return {"rope_scaling": dict(rope), "rope_frequencies": frequencies.tolist(), "rope_gain": gain}


def check_tensor_parallel(model: Architecture, setting: str, ranks: int) -> None:
    parts = {
        "attention heads": model.heads,
        "key-value heads": model.kv_heads,
        "MLP units": model.mlp_size,
    }
    if setting.startswith("rollout") and ranks % model.kv_heads == 0:
        del parts["key-value heads"]  # SGLang copies these
    if setting.startswith("learner") and model.experts:
        del parts["MLP units"]  # an expert is never split
    fitting = [n for n in range(1, model.heads + 1) if not any(p % n for p in parts.values())]
    for name, count in parts.items():
        if count % ranks:
            raise ConfigError(
                f"{setting}={ranks} does not divide the model's {count} {name}. "
                f"This model can take: {', '.join(map(str, fitting))}."
            )


def tensor_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Every tensor of the model, by its Hugging Face name."""
    hidden, mlp = model.hidden_size, model.mlp_size
    query, key = model.heads * model.head_size, model.kv_heads * model.head_size
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, query),
    }
    if model.experts:
        layer["mlp.gate.weight"] = (model.experts, hidden)
    for prefix in [f"mlp.experts.{number}" for number in range(model.experts)] or ["mlp"]:
        layer[f"{prefix}.gate_proj.weight"] = layer[f"{prefix}.up_proj.weight"] = (mlp, hidden)
        layer[f"{prefix}.down_proj.weight"] = (hidden, mlp)
    for name, rows in (("q", query), ("k", key), ("v", key)):
        layer[f"self_attn.{name}_proj.weight"] = (rows, hidden)
        if model.qkv_bias:
            layer[f"self_attn.{name}_proj.bias"] = (rows,)
        if model.qk_norm and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (model.head_size,)

    shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (model.vocab_size, hidden),
        "model.norm.weight": (hidden,),
    }
    if not model.tied_embeddings:
        shapes["lm_head.weight"] = (model.vocab_size, hidden)
    for index in range(model.layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def weight_bytes(model: Architecture, dtype: str) -> int:
    return sum(map(math.prod, tensor_shapes(model).values())) * (4 if dtype == "float32" else 2)


def first_misfit(shapes: Mapping[str, Sequence[int]], model: Architecture) -> str | None:
    """Describes a tensor that the model needs, and that is missing or has another shape."""
    for name, needed in tensor_shapes(model).items():
        if name not in shapes:
            return f"{name} is missing"
        if tuple(shapes[name]) != needed:
            return f"{name} has shape {tuple(shapes[name])} where the config needs {needed}"
    return None
