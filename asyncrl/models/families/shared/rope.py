"""This module reads a model's rotary position embeddings from its Hugging Face config."""

from typing import Any

ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # These do not depend on the length.


def unsupported_features(hf_config: Any) -> dict[str, bool]:
    """Say, for each kind of rope that the learner cannot compute, whether the model uses it."""
    rope_type = hf_config.rope_parameters["rope_type"]
    return {f"{rope_type} rope scaling": rope_type not in ROPE_TYPES}


def rotated_share(hf_config: Any) -> float:
    """Return the share of each head that the config says is rotated."""
    return hf_config.rope_parameters.get("partial_rotary_factor", 1.0)


def plain_frequencies(theta: float, rotary_size: int) -> list[float]:
    """Return an unscaled rope's frequencies, rounded as transformers rounds them."""
    import torch

    return (1 / theta ** (torch.arange(0, rotary_size, 2).float() / rotary_size)).tolist()


def longest_context(hf_config: Any) -> int:
    """YaRN stretches the original context by its factor, whether or not the config counts that."""
    rope, stated = hf_config.rope_parameters, hf_config.max_position_embeddings
    if rope["rope_type"] != "yarn" or not rope["factor"]:
        return stated
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))


def architecture_fields(hf_config: Any) -> dict[str, Any]:
    """Return the fields of `Architecture` whose names start with `rope_`."""
    rope = hf_config.rope_parameters
    fields = {"rope_theta": rope["rope_theta"]}
    if rope["rope_type"] == "default":
        return fields
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config)
    scaled = {"rope_scaling": dict(rope), "rope_frequencies": frequencies.tolist()}
    return fields | scaled | {"rope_gain": gain}
