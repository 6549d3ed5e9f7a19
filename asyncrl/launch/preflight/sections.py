"""This module checks the sources' `reward` and `env` sections against those of the run."""

import contextlib
from collections.abc import Iterator

from asyncrl.config import Config
from asyncrl.config.sources import OWN_SECTIONS, SourceTask
from asyncrl.errors import ConfigError
from asyncrl.tasks.rewards.load import check_reward


def check_rewards(config: Config) -> None:
    """Raise `ConfigError` if the reward of any source that the run uses cannot be loaded."""
    for task in {task.reward.model_dump_json(): task for task in config.tasks()}.values():
        with naming_source(config, task):
            check_reward(task.reward)


@contextlib.contextmanager
def naming_source(config: Config, task: SourceTask) -> Iterator[None]:
    """Say in an error whose sections it is about, since its text names the run's settings."""
    try:
        yield
    except ConfigError as error:
        if task.has_own_sections:
            raise ConfigError(f"In the source {task.source.label}: {error}") from None
        raise ConfigError(" ".join([str(error), *_unlike_training(config, task)])) from None


def doubts_about_sections(config: Config) -> list[str]:
    """Warn of a section that nothing uses, and of a source that may get the wrong one."""
    warnings, sources = [], config.data.entries()
    for name in OWN_SECTIONS:
        is_set = getattr(config, name).model_dump(exclude_defaults=True)
        if is_set and all(getattr(source, name) is not None for source in sources):
            warnings.append(f"The run's {name} section is not used: every source has its own.")
    for task in config.tasks():
        warnings += _unlike_training(config, task)
        if task.source.reward and task.source.reward.fn is None and config.reward.fn is not None:
            warnings.append(
                f"The reward section of {task.source.label} replaces the run's whole and sets no "
                f"fn, so that source's reward is {task.reward.fn}."
            )
    return warnings


def _unlike_training(config: Config, task: SourceTask) -> list[str]:
    if not task.is_held_out or task.has_own_sections:
        return []
    if not all(config.task_of(source).has_own_sections for source in config.data.train_sources()):
        return []
    return [
        f"The evaluation set {task.source.label} uses the run's reward and env sections, although "
        "every training source has its own. Give the set its own, unless that is meant."
    ]
