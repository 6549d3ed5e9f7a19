"""This module says what a model's config changes in the server's options, or rules out."""

from collections.abc import Collection
from typing import Any

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.config_file import text_part

# `boot/processed_images.py` gives an image's tokens the positions that these models expect.
SGLANG_TAKES_IMAGES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
HYBRIDS = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
STATES_PER_REQUEST = 4  # SGLang reserves at most so many recurrent states for a running request.
USE_EMBEDDED = "Set rollout.engine=embedded."


def model_options(config: Config, hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the options that make SGLang compute the model as transformers does."""
    options: dict[str, Any] = {}
    if overrides := _config_overrides(hf_config):
        options["json_model_override_args"] = overrides
    if hf_config["model_type"] in SGLANG_TAKES_IMAGES:
        # Or some of SGLang's paths would interpolate the vision tower's positions differently.
        options["enable_precise_embedding_interpolation"] = True
        options["mm_feature_transport"] = "cpu"  # The others reserve GPU memory for no use.
    if config.run.device == "cpu" and hf_config["model_type"] in HYBRIDS:
        options |= {
            "mamba_radix_cache_strategy": "no_buffer",  # The other strategies need a GPU.
            "disable_overlap_schedule": True,
            # If this were unset, the states would take most of the machine's memory.
            "max_mamba_cache_size": STATES_PER_REQUEST * config.rollout.max_running,
        }
    return options


def check_model(
    config: Config, hf_config: dict[str, Any], implemented: Collection[str] | None
) -> None:
    """Raise `ConfigError` if SGLang cannot run the model.

    `implemented` has the architectures that SGLang has code for, unless any will do.
    """
    kind, text = hf_config["model_type"], text_part(hf_config)
    names = hf_config.get("architectures") or []
    if implemented is not None and names and not any(name in implemented for name in names):
        raise ConfigError(f"SGLang has no implementation of {names[0]}. {USE_EMBEDDED}")
    if kind == "gpt_oss" and config.run.device == "cpu":
        raise ConfigError(
            f"SGLang cannot run a {kind} model on a CPU, where its attention has no sinks. "
            + USE_EMBEDDED
        )
    if kind == "qwen3_vl_moe" and text["hidden_size"] / text["moe_intermediate_size"] in (1, 2):
        raise ConfigError(
            f"SGLang expects the experts of a {kind} model transposed, and the learner does not "
            f"transpose a square matrix. {USE_EMBEDDED}"
        )
    if kind in HYBRIDS and text.get("layer_types"):
        is_full = [name == "full_attention" for name in text["layer_types"]]
        interval = _full_attention_interval(text)
        if is_full != [(index + 1) % interval == 0 for index in range(len(is_full))]:
            raise ConfigError(
                "SGLang needs full attention in every n-th layer, and the model's layer_types "
                f"follow no such rule. {USE_EMBEDDED}"
            )


def check_takes_images(model_type: str) -> None:
    """Raise `ConfigError` unless the engine can send images to such a model."""
    if model_type not in SGLANG_TAKES_IMAGES:
        raise ConfigError(
            f"The prompts have images, which rollout.engine=sglang cannot give to a {model_type} "
            f"model. It takes images for {', '.join(SGLANG_TAKES_IMAGES)}. {USE_EMBEDDED}"
        )


def _config_overrides(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that SGLang reads, and that transformers does not write."""
    kind, text = hf_config["model_type"], text_part(hf_config)
    # Some of SGLang's models look for these outside `rope_parameters`, and else take a default.
    rope = text.get("rope_parameters") or {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if kind == "deepseek_v3":
        keys |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if kind in HYBRIDS:
        keys["full_attention_interval"] = _full_attention_interval(text)
    if text is hf_config:
        return keys
    if kind in HYBRIDS:
        return {"text_config": keys, "vision_config": {"deepstack_visual_indexes": []}}
    return {}


def _full_attention_interval(text: dict[str, Any]) -> int:
    if not text.get("layer_types"):
        return text.get("full_attention_interval", 4)
    return [*text["layer_types"], "full_attention"].index("full_attention") + 1
