"""This module settles the settings that depend on the machine, the directory or each other."""

import contextlib
import importlib.util
import os
import secrets
import time
from pathlib import Path
from urllib.parse import urlsplit

from asyncrl.config import Config
from asyncrl.config.distillation import rename_teachers
from asyncrl.config.env import EnvSettings
from asyncrl.config.load import reloaded
from asyncrl.config.reward import RewardSettings
from asyncrl.config.sources import with_default_fn
from asyncrl.config.teacher import is_served
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.sections import naming_source
from asyncrl.tasks.data import arithmetic
from asyncrl.tasks.data.files import resolve_source
from asyncrl.tasks.rewards.load import resolve_reward
from asyncrl.tasks.tools.servers import resolve_servers
from asyncrl.tasks.user_code import resolve_name


def resolve_names(given: Config, data: bool = True) -> Config:
    """Return a copy of the settings that means the same in any directory, on any node."""
    config = reloaded(given)
    config.run.dir = _absolute(config.run.dir or f"runs/{new_name()}")
    if Path(config.model.path).expanduser().is_dir():
        config.model.path = _absolute(config.model.path)
    if "/" in (config.rollout.sglang_python or ""):
        config.rollout.sglang_python = _absolute(str(config.rollout.sglang_python))
    if not config.is_supervised:
        _resolve_code(config)
    resolve_algo(config)
    rename_teachers(config, _resolve_teacher)
    _resolve_curriculum(config)
    config.data.prompt_template = _template("prompt_template", config.data.prompt_template)
    if config.data.chat_template != "none":
        config.data.chat_template = _template("chat_template", config.data.chat_template)
    _resolve_evaluation(config, was_asked_for="every_steps" in given.eval.model_fields_set)
    if data:
        resolve_sources(config, "train", "eval")
    return config


def new_name() -> str:
    """Make up a folder's name from the time and a few random digits."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def resolve_sources(config: Config, *keys: str) -> None:
    """Make the paths under these keys of `data` definite, and refuse a label that repeats."""
    for key in keys:
        value, setting = getattr(config.data, key), f"data.{key}"
        if isinstance(value, str):
            setattr(config.data, key, resolve_source(setting, value))
        elif value is not None:
            for source in value:
                source.path = resolve_source(setting, source.path)
            labels = [source.label for source in value]
            if twice := [label for label in labels if labels.count(label) > 1]:
                raise ConfigError(f"{setting} has {twice[0]} twice. Give each entry a name.")


def resolve_device(config: Config, has_gpus: bool) -> None:
    """Replace `auto` in the device, the dtypes and the learner's kernels."""
    if config.run.device == "auto":
        config.run.device = "cuda" if has_gpus else "cpu"
    for section in (config.rollout, config.learner):
        if section.dtype == "auto":
            section.dtype = "bfloat16" if config.run.device == "cuda" else "float32"
    if config.weights.dtype == "auto":
        config.weights.dtype = config.rollout.dtype
    if config.learner.kernels == "auto":
        has_engine = importlib.util.find_spec("transformer_engine") is not None
        can_use_it = has_engine and config.run.device == "cuda" and not config.lora.rank
        config.learner.kernels = "transformer_engine" if can_use_it else "torch"


def resolve_algo(config: Config) -> None:
    """Make the paths of the user's own advantage, loss, reference and critic absolute.

    What a preset fills in stays unset, so that another preset can take its place.
    """
    for key in ("advantage", "loss"):
        if ".py:" in (name := getattr(config.algo, key) or ""):
            setattr(config.algo, key, resolve_name(f"algo.{key}", name))
    for section, key in ((config.algo, "reference"), (config.critic, "path")):
        if (path := getattr(section, key)) and Path(path).expanduser().is_dir():
            setattr(section, key, _absolute(path))


def _resolve_code(config: Config) -> None:
    tasks = list(map(config.task_of, config.data.entries()))
    if not any(task.has_own_sections for task in tasks):  # Otherwise each source has its default.
        config.reward = with_default_fn(config.reward, config.env)
    _resolve_sections(config.reward, config.env)
    for task in tasks:
        with naming_source(config, task):
            _resolve_sections(task.source.reward, task.source.env)
            if task.env.driver is None and any(term.fn == "env" for term in task.reward.terms()):
                raise ConfigError("reward.fn is env, but env.fn is not set, and nor is env.agent.")


def _resolve_sections(reward: RewardSettings | None, env: EnvSettings | None) -> None:
    if reward:
        resolve_reward(reward)
    if env:
        env.fn = env.fn and resolve_name("env.fn", env.fn)
        env.agent = env.agent and resolve_name("env.agent", env.agent)
        env.tools = [resolve_name("env.tools", name) for name in env.tools]
        resolve_servers(env.mcp)


def _resolve_teacher(teacher: str) -> str:
    """Give each folder one name, so that sources which spell it differently share a server."""
    if is_served(teacher):
        folder = Path(teacher).expanduser()
        return os.path.abspath(folder) if folder.is_dir() else teacher
    with contextlib.suppress(ValueError):
        url = urlsplit(teacher)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return teacher
    raise ConfigError(
        "A teacher's URL must look like http://host:30000, or with a key http://:KEY@host:30000. "
        "Percent-encode any special characters in the key."
    )


def _resolve_curriculum(config: Config) -> None:
    if config.filter.is_own:
        config.filter.keep = resolve_name("filter.keep", config.filter.keep)
    if config.data.sampler is not None:
        config.data.sampler = resolve_name("data.sampler", config.data.sampler)


def _resolve_evaluation(config: Config, was_asked_for: bool) -> None:
    data, settings = config.data, config.eval
    if data.eval is None and data.train == arithmetic.NAME:
        data.eval = arithmetic.NAME
    if data.eval is None:
        if was_asked_for and settings.every_steps:
            raise ConfigError("eval.every_steps is set, but there is no data.eval to evaluate on.")
        settings.every_steps = 0
    if settings.target is not None and not settings.every_steps:
        raise ConfigError("eval.target needs data.eval, and eval.every_steps above 0.")


def _template(key: str, value: str | None) -> str | None:
    """Return the template's text, so that the run does not depend on its file."""
    if value is None or "{{" in value or "{%" in value:
        return value
    try:
        text = Path(os.path.expanduser(value)).read_text("utf-8-sig")
    except (OSError, ValueError):
        raise ConfigError(f"data.{key} is neither Jinja nor a readable file: {value}") from None
    if "{{" not in text and "{%" not in text:
        raise ConfigError(f"data.{key}: {value} has no Jinja in it.")
    return text


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
