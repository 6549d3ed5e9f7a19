"""Settings that depend on the machine, the working directory or each other, made definite."""

import secrets
import time
from pathlib import Path

from asyncrl.config import Config, load_config
from asyncrl.data import arithmetic
from asyncrl.errors import ConfigError
from asyncrl.rewards.load import resolve_reward


def resolve(given: Config) -> Config:
    config = load_config(given.model_dump())  # a copy, and it checks attributes that were assigned
    new_folder = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    config.run.dir = _absolute(config.run.dir or new_folder)
    config.reward.fn = resolve_reward(config.reward.fn)
    if Path(config.model.path).expanduser().is_dir():
        config.model.path = _absolute(config.model.path)
    _resolve_data(config, asked_for_eval="every_steps" in given.eval.model_fields_set)
    _resolve_device(config)
    return config


def _resolve_data(config: Config, asked_for_eval: bool) -> None:
    data = config.data
    if data.eval is None and data.train == arithmetic.NAME:
        data.eval = arithmetic.NAME
    data.train = _resolve_source("data.train", data.train)
    if data.eval is not None:
        data.eval = _resolve_source("data.eval", data.eval)
    elif asked_for_eval and config.eval.every_steps:
        raise ConfigError("eval.every_steps is set, but there is no data.eval to evaluate on.")
    else:
        config.eval.every_steps = 0


def _resolve_source(setting: str, source: str) -> str:
    if source == arithmetic.NAME:
        return source
    if not Path(source).expanduser().is_file():
        raise ConfigError(f"{setting}: there is no file {source}.")
    return _absolute(source)


def _resolve_device(config: Config) -> None:
    gpus = 0 if config.run.device == "cpu" else _count_gpus()
    if config.run.device == "auto":
        config.run.device = "cuda" if gpus else "cpu"
    if config.run.device == "cuda":
        needed = config.learner.ranks
        if config.rollout.engine == "sglang":  # an embedded engine can share the learner's
            needed += config.rollout.replicas * config.rollout.tensor_parallel
        if needed > gpus:
            raise ConfigError(
                f"This layout needs {needed} GPUs, and {gpus} are visible. Make it smaller, or "
                "set run.device=cpu."
            )
    for section in (config.rollout, config.learner):
        if section.dtype == "auto":
            section.dtype = "bfloat16" if config.run.device == "cuda" else "float32"
    if config.weights.dtype == "auto":
        config.weights.dtype = config.rollout.dtype


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
