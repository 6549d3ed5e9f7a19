"""This module chooses between Megatron's layers and the general route, as `learner.layers` says."""

from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture, architecture_of
from asyncrl.models.config_file import class_name_of
from asyncrl.models.families import all_families


def choose_route(hf_config: Any, layers: str) -> tuple[Architecture, tuple[str, ...]]:
    """Return the model's architecture, with notes on why it takes the general route, if it does."""
    class_name_of(hf_config)  # This refuses what is no causal language model.
    notes = []
    if layers != "transformers":
        try:
            return _on_megatron(hf_config), ()
        except ConfigError as refusal:
            reason = str(refusal).removeprefix("model.path: ").removesuffix(".")
            if layers == "megatron":
                raise ConfigError(
                    f"model.path: {reason} on Megatron's layers. Set learner.layers=transformers."
                ) from None
            notes.append(f"The learner takes transformers' layers: {reason} on Megatron's.")
    from asyncrl.models.general.describe import describe

    return describe(hf_config), tuple(notes)


def _on_megatron(hf_config: Any) -> Architecture:
    if hf_config.model_type not in all_families():
        raise ConfigError(f"the architecture {hf_config.model_type} is not supported")
    return architecture_of(hf_config)
