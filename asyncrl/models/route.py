"""This module chooses between Megatron's layers and the general route, as `learner.layers` says."""

from typing import Any

from msgspec import structs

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
    # These import torch and transformers' models, which takes seconds.
    from asyncrl.models.general.describe import describe
    from asyncrl.models.miniature import make_miniature
    from asyncrl.models.parity import choose_learner_attention
    from asyncrl.models.shrinking import Shrinking

    try:
        model = describe(hf_config)
        miniature = make_miniature(hf_config, model, Shrinking())
        attention, problem = choose_learner_attention(miniature)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"model.path: transformers cannot build or train a model with this config "
            f"({type(error).__name__}: {error})."
        ) from None
    if problem:
        notes.append(
            "The learner gives each sequence a pass of its own and shares no prefix, which is "
            f"slower but exact. Its packed path does not suit the model: {problem}."
        )
    return structs.replace(model, details=model.details | {"attention": attention}), tuple(notes)


def _on_megatron(hf_config: Any) -> Architecture:
    if hf_config.model_type not in all_families():
        raise ConfigError(f"the architecture {hf_config.model_type} is not supported")
    return architecture_of(hf_config)
