"""A fully asynchronous off-policy RL trainer for language models.

The names in `__all__` are the whole Python API. Every submodule is internal.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.errors import ConfigError, RunError

__all__ = ["Config", "ConfigError", "RunError", "load_config", "train"]


def train(config: Config | Mapping[str, Any] | str | PathLike[str] | None = None) -> Path:
    """Train, or resume if `run.dir` holds a checkpoint, and return the run's folder.

    `config` is a `Config`, nested settings, the path of a YAML file, or None for the quickstart.
    """
    from asyncrl.run import run  # imported late, so that the roles do not import the driver

    if not isinstance(config, Config):
        config = load_config(config)
    return run(config)
