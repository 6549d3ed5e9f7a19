"""This module turns a verl command into our settings. An absent override takes verl's default."""

from typing import Any

from asyncrl.commands.verl.algorithm import convert_algorithm
from asyncrl.commands.verl.conversion import MISSING, Conversion, in_sections
from asyncrl.commands.verl.data import convert_data
from asyncrl.commands.verl.entry import find_trainer, split_command
from asyncrl.commands.verl.layout import convert_layout
from asyncrl.commands.verl.leftovers import sort_leftovers
from asyncrl.commands.verl.model import convert_model
from asyncrl.commands.verl.overrides import Overrides
from asyncrl.commands.verl.reward import convert_reward
from asyncrl.commands.verl.schedule import convert_schedule
from asyncrl.commands.verl.sft import convert_sft
from asyncrl.commands.verl.sft_keys import OLDER_TRAINER, sft_overrides
from asyncrl.config import load_config
from asyncrl.errors import ConfigError


def convert(words: list[str]) -> Conversion:
    """Convert the words of a verl command line. The settings that come out always load."""
    command, result = split_command(words), Conversion()
    module = command.module or ""
    given = sft_overrides(command) if "sft" in module else Overrides(command.words)
    trainer = find_trainer(command, given, result)
    convert_model(given, result)
    if "sft" in module:
        convert_sft(given, result, trainer, is_older=OLDER_TRAINER in module)
    else:
        data = convert_data(given, result)
        convert_schedule(given, result, trainer, data.rows if data else None)
        convert_algorithm(given, result, trainer)
        convert_reward(given, result, trainer, data)
        convert_layout(given, result, trainer)
    _convert_records(given, result)
    sort_leftovers(given, result)
    _remove_refused(result)
    return result


def _convert_records(given: Overrides, result: Conversion) -> None:
    if folder := given.text("trainer.default_local_dir"):
        result.set("run.dir", f"{folder}/asyncrl")
    named = given.take("trainer.logger", default=[])
    loggers = [str(name) for name in (named if isinstance(named, list) else [named])]
    if "wandb" in loggers:
        project = given.text("trainer.project_name", default="verl_examples")
        result.set("log.wandb_project", project)
    result.set("log.tensorboard", "tensorboard" in loggers or None)
    if others := [name for name in loggers if name not in ("console", "wandb", "tensorboard")]:
        result.harmless.append(f"trainer.logger=[{','.join(others)}]")


def _remove_refused(result: Conversion) -> None:
    """Move each setting that our schema refuses into the mark.

    Settings are tried in the order in which they were set, so one that needs another comes later.
    """
    if _problem_with(result.settings) is None:
        return
    kept: dict[str, Any] = {"model.path": MISSING, "data.train": MISSING}
    for key, value in result.settings.items():
        if problem := _problem_with(kept | {key: value}):
            result.mark(f"The script gives {key}={value}, which is left out. {problem}")
        else:
            kept[key] = value
    result.settings = kept


def _problem_with(settings: dict[str, Any]) -> str | None:
    try:
        load_config(in_sections(settings))
    except ConfigError as error:
        return " ".join(str(error).splitlines())
    return None
