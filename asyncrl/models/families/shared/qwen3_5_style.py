"""Qwen3.5's families mix linear with gated attention, and may come with a vision tower."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from asyncrl.models.architecture import Architecture
from asyncrl.models.families.shared import llama_style
from asyncrl.models.family import CARRIED, Family, Layer, LinearShape, TensorRule, TensorRules

LAYER_TYPES = {"linear_attention", "full_attention"}
VISION_KEYS = (
    *("depth", "hidden_size", "intermediate_size", "out_hidden_size", "num_position_embeddings"),
    *("in_channels", "patch_size", "temporal_patch_size", "spatial_merge_size"),
)


def read_config(hf_config: Any, mlp_size: int) -> Architecture:
    """Read a text model. Without images, the rope's three axes all have the same position."""
    kinds = hf_config.layer_types
    key_heads, value_heads = hf_config.linear_num_key_heads, hf_config.linear_num_value_heads
    llama_style.refuse(
        {
            **{f"layers of the type {kind}": kind not in LAYER_TYPES for kind in kinds},
            "attention_bias": hf_config.attention_bias,
            "attention without an output gate": not getattr(hf_config, "attn_output_gate", True),
            f"{value_heads} value heads for {key_heads} key heads": value_heads % key_heads,
        }
    )
    details = {
        "linear_layers": [index for index, kind in enumerate(kinds) if kind == "linear_attention"],
        "linear": {
            "key_heads": key_heads,
            "value_heads": value_heads,
            "key_size": hf_config.linear_key_head_dim,
            "value_size": hf_config.linear_value_head_dim,
            "kernel_size": hf_config.linear_conv_kernel_dim,
        },
    }
    return structs.replace(llama_style.read_common_keys(hf_config, mlp_size), details=details)


def layers(model: Architecture, **mlp: Any) -> list[Layer]:
    """Describe the layers. `mlp` holds the fields of `Layer` that describe experts."""
    plain = Layer(model.mlp_size, offsets_norms=True, **mlp)
    linear = replace(plain, linear=LinearShape(**model.details["linear"]))
    full = replace(plain, qk_norm=True, gates_attention=True)
    return [linear if x in model.details["linear_layers"] else full for x in range(model.layers)]


def with_vision(text: Family, name: str) -> Family:
    """Make the family whose checkpoints hold that text model beside a vision tower."""

    def read_both(hf_config: Any) -> Architecture:
        vision = {key: getattr(hf_config.vision_config, key) for key in VISION_KEYS}
        llama_style.refuse(
            {
                "quantized weights": getattr(hf_config, "quantization_config", None),
                "patches that are not square": not all(isinstance(x, int) for x in vision.values()),
            }
        )
        model = text.read_config(hf_config.text_config)
        return structs.replace(
            model,
            family=name,
            tied_embeddings=hf_config.tie_word_embeddings,
            image_token=hf_config.image_token_id,
            details=model.details | {"vision": vision},
        )

    def outer_tensors(model: Architecture) -> TensorRules:
        rules = {ours: _in_language_model(x) for ours, x in text.outer_tensors(model).items()}
        for theirs, shape in _vision_shapes(model.details["vision"]).items():
            rule = TensorRule({f"model.visual.{theirs}": shape}, is_buffer=True)
            rules[CARRIED + theirs.replace(".", "_")] = rule
        return rules

    return replace(
        text,
        name=name,
        read_config=read_both,
        outer_tensors=outer_tensors,
        layer_prefix="model.language_model.layers.{}.",
    )


def _in_language_model(rule: TensorRule) -> TensorRule:
    shapes = rule.shapes.items()
    return replace(
        rule, shapes={x.replace("model.", "model.language_model."): s for x, s in shapes}
    )


def _vision_shapes(vision: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """Every module of the tower but the table of positions has a bias for its outputs."""
    width, inner, side = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    merged = width * vision["spatial_merge_size"] ** 2
    patch = (vision["in_channels"], vision["temporal_patch_size"], side, side)
    weights: dict[str, tuple[int, ...]] = {
        "patch_embed.proj": (width, *patch),
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (vision["out_hidden_size"], merged),
    }
    block = {
        "norm1": (width,),
        "norm2": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.linear_fc1": (inner, width),
        "mlp.linear_fc2": (width, inner),
    }
    for index in range(vision["depth"]):
        weights |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    return {
        "pos_embed.weight": (vision["num_position_embeddings"], width),
        **{f"{name}.weight": shape for name, shape in weights.items()},
        **{f"{name}.bias": shape[:1] for name, shape in weights.items()},
    }
