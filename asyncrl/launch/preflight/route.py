"""This module settles how the learner and the embedded engine will run the model."""

from dataclasses import dataclass, replace
from typing import Any

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.resume import stored_identity
from asyncrl.models.architecture import GENERAL, family_of
from asyncrl.models.route import choose_route
from asyncrl.models.source import ModelSource
from asyncrl.records.checkpoints import latest_step
from asyncrl.records.folder import RunFolder
from asyncrl.role import ModelFacts

MEGATRON_ONLY = ("tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel")
# The general route has no use for the options in `learner.megatron_args` that start like this.
MEGATRON_ONLY_OPTIONS = (
    "sequence_parallel",
    "moe_",
    "num_layers_in_",
    "bias_",
    "recompute_modules",
)


@dataclass(frozen=True)
class Parity:
    """This record holds the miniature that the learner will check itself on, as it starts."""

    miniature: Any
    engine_attention: str
    warnings: list[str]


def layers_wanted(config: Config, folder: RunFolder) -> str:
    """A run that took the general route stays on it, even once its model has gained a family."""
    if config.learner.layers == "auto" and folder.marker.exists() and latest_step(folder):
        stored = stored_identity(folder)
        if stored.get("learner.layers") == "transformers":
            return "transformers"
    return config.learner.layers


def for_images(config: Config, source: ModelSource) -> ModelSource:
    """Put a model on the general route, which alone trains on images."""
    if source.architecture.family == GENERAL:
        return source
    if config.learner.layers == "megatron":
        raise ConfigError(
            "The prompts have images, and Megatron's layers take only text. Set "
            "learner.layers=transformers."
        )
    model, notes = choose_route(source.hf_config, "transformers")
    reason = "The learner takes transformers' layers, because the prompts have images."
    return replace(source, architecture=model, notes=(reason, *notes))


def with_route(config: Config, source: ModelSource, given: Config) -> Config:
    """Return the settings with the route filled in, or refuse those that the route lacks."""
    model, config = source.architecture, config.model_copy(deep=True)
    learner = config.learner
    learner.layers = "transformers" if model.family == GENERAL else "megatron"
    learner.share_prefixes = learner.share_prefixes and family_of(model).shares_prefixes
    if model.family == GENERAL and given.learner.kernels == "auto":
        learner.kernels = "torch"
    config.freeze()
    if config.mode.trains and learner.freeze_vision and model.image_token is None:
        raise ConfigError("learner.freeze_vision is set, but the model has no vision tower.")
    if config.mode.trains and model.family == GENERAL:
        _check_general_route(config, source)
    return config


def check_parity(config: Config, source: ModelSource, facts: ModelFacts) -> Parity:
    """Make the model's miniature, and with it choose how the embedded engine runs the model."""
    from asyncrl.models.miniature import make_miniature
    from asyncrl.models.shrinking import Shrinking

    learner = config.learner
    shrinking = Shrinking(max(2, learner.pipeline_parallel), learner.tensor_parallel)
    miniature = make_miniature(source.hf_config, source.architecture, shrinking)
    if config.rollout.engine != "embedded" or not config.replicas:
        return Parity(miniature, facts.engine_attention, [])
    from asyncrl.rollout.engines.embedded_check import choose_engine_attention

    attention, problem = choose_engine_attention(config, facts, miniature)
    warning = (
        "The embedded engine gives each sequence a pass of its own, which is slower but exact. Its "
        f"batched path does not suit the model, as with any that has a recurrent state: {problem}."
    )
    return Parity(miniature, attention, [warning] if problem else [])


def _check_general_route(config: Config, source: ModelSource) -> None:
    learner = config.learner
    lacking = [key for key in MEGATRON_ONLY if getattr(learner, key) > 1]
    lacking += ["replay_routing"] * learner.replay_routing
    lacking += ["kernels=transformer_engine"] * (learner.kernels != "torch")
    lacking += [
        f"megatron_args.{key}"
        for key, value in learner.megatron_args.items()
        if value and key.startswith(MEGATRON_ONLY_OPTIONS)
    ]
    if lacking:
        problem = (
            f"learner.{lacking[0]} needs Megatron's layers. transformers' layers have only data "
            "parallelism, so use learner.data_parallel."
        )
        raise ConfigError(" ".join([problem, *source.notes[:1]]))
    if config.lora.rank and not source.architecture.details["takes_adapters"]:
        raise ConfigError(
            "lora.rank is set, but the model's layers have no plain linear layer to adapt."
        )
