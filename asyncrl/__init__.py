"""A fully asynchronous off-policy RL trainer for language models.

The names in `__all__` are the whole Python API. Every submodule is internal.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.config.load import load_for
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError, RunError

__all__ = ["Config", "ConfigError", "RunError", "load_config", "sft", "train"]


def train(config: Config | Mapping[str, Any] | str | PathLike[str] | None = None) -> Path:
    """Train, or resume if `run.dir` holds a checkpoint, and return the run's folder.

    `config` is a `Config`, nested settings, the path of a YAML file, or None for the quickstart.
    """
    from asyncrl.run import run  # imported late, so that the roles do not import the driver

    if not isinstance(config, Config):
        config = load_config(config)
    return run(config)


def sft(config: Config | Mapping[str, Any] | str | PathLike[str] | None = None) -> Path:
    """Train on the assistant's turns in `data.train`, or resume, and return the run's folder.

    `config` is given as for `train`. The run names the settings that it has no use for.
    """
    from asyncrl.run import run

    if not isinstance(config, Config):
        config = load_for(Mode.SUPERVISED, config)
    elif not config.is_supervised:
        config = load_for(Mode.SUPERVISED, config.model_dump(mode="json", exclude_defaults=True))
    return run(config)
