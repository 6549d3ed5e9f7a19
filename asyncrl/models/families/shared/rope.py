"""This module reads a model's rotary position embeddings from its Hugging Face config."""

from typing import Any

ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # These do not depend on the length.


def unsupported_features(hf_config: Any) -> dict[str, bool]:
    """Say, for each kind of rope that the learner cannot compute, whether the model uses it."""
    rope = hf_config.rope_parameters
    return {
        f"{rope['rope_type']} rope scaling": rope["rope_type"] not in ROPE_TYPES,
        "partial rotary embeddings": rope.get("partial_rotary_factor", 1.0) != 1.0,
    }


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
