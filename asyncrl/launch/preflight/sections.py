"""This module checks the sources' `reward` and `env` sections against those of the run."""

import contextlib
from collections.abc import Iterator

from asyncrl.config import Config
from asyncrl.config.sources import OWN_SECTIONS, SourceTask
from asyncrl.errors import ConfigError
from asyncrl.tasks.rewards.load import CheckedReward, check_reward


def check_rewards(config: Config) -> list[CheckedReward]:
    """Return the checked reward of each of `config.tasks()`. Each section is loaded only once."""
    by_section, rewards = dict[str, CheckedReward](), []
    for task in config.tasks():
        with naming_source(config, task):
            given = config.task_of(task.source).reward  # as it is before evaluation changes it
            if (section := given.model_dump_json()) not in by_section:
                by_section[section] = check_reward(given)
            _check_comparisons(config, task)
        rewards.append(by_section[section])
    return rewards


def _check_comparisons(config: Config, task: SourceTask) -> None:
    """Refuse a `compare` reward that has no group to compare within."""
    for term in (task.source.reward or config.reward).terms():
        if term.compares_with != "group":
            continue
        if task.is_held_out and task.source.reward and "against" in term.args:
            raise ConfigError("An evaluation compares with references, so remove against: group.")
        if not task.is_held_out and config.batch.samples_per_prompt < 2:
            raise ConfigError(
                "The compare reward needs batch.samples_per_prompt of 2 or more. To compare one "
                "response with its row's answer, set reward.args.against=reference."
            )


@contextlib.contextmanager
def naming_source(config: Config, task: SourceTask) -> Iterator[None]:
    """Say in an error whose sections it is about, since its text names the run's settings."""
    try:
        yield
    except ConfigError as error:
        text = " ".join([str(error), *_why_an_answer(task, error), *_unlike_training(config, task)])
        source = f"In the source {task.source.label}: " if task.has_own_sections else ""
        raise ConfigError(source + text) from None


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


def _why_an_answer(task: SourceTask, error: ConfigError) -> list[str]:
    compares = task.is_held_out and any(term.fn == "compare" for term in task.reward.terms())
    if not compares or "data.answer_key" not in str(error):
        return []
    return [
        "An evaluation with the compare reward needs each row's reference answer. If the set has "
        "none, give it a reward section of its own, or set eval.every_steps=0."
    ]


def _unlike_training(config: Config, task: SourceTask) -> list[str]:
    if not task.is_held_out or task.has_own_sections:
        return []
    if not all(config.task_of(source).has_own_sections for source in config.data.train_sources()):
        return []
    return [
        f"The evaluation set {task.source.label} uses the run's reward and env sections, although "
        "every training source has its own. Give the set its own, unless that is meant."
    ]
