"""This module builds the policy from Megatron's layers or from transformers' layers."""

from collections.abc import Collection
from typing import Any

from asyncrl.config import Config
from asyncrl.learner.model import Policy
from asyncrl.learner.options import LayeredConfig
from asyncrl.models.architecture import GENERAL, Architecture
from asyncrl.models.images import ImageReader


def build_policy(
    options: LayeredConfig,
    model: Architecture,
    config: Config,
    fast_paths: Collection[str] = (),
    images: ImageReader | None = None,
    is_critic: bool = False,
) -> Any:
    """Return a `Policy` or a `GeneralPolicy` on the run's device, without its weights."""
    if model.family != GENERAL:
        return Policy(options, model, config, fast_paths, is_critic).to(config.run.device)
    from asyncrl.learner.general_model import GeneralPolicy  # transformers takes seconds to import.

    return GeneralPolicy(options, model, config, fast_paths, images, is_critic).to(
        config.run.device
    )
