"""This module works out which teachers a run asks, and which servers it starts for them."""

from collections.abc import Callable

from asyncrl.config.schema import Config, Mode
from asyncrl.config.sources import SourceTask
from asyncrl.config.task import DataSource, EvalSet
from asyncrl.config.teacher import is_served


def can_estimate_kl(source: DataSource) -> bool:
    """An evaluation estimates a KL divergence only if it samples from the policy as it is."""
    return not isinstance(source, EvalSet) or source.temperature == source.top_p == 1


def teacher_for(config: Config, task: SourceTask) -> str | None:
    """Return the teacher that scores a source's responses, if any does."""
    samples = config.mode in (Mode.TRAIN, Mode.EVALUATE)
    return config.teacher_of(task.source) if samples and can_estimate_kl(task.source) else None


def teachers_of(config: Config) -> list[str]:
    """List the teachers that the run asks, each once."""
    return list(dict.fromkeys(filter(None, (teacher_for(config, x) for x in config.tasks()))))


def teacher_servers(config: Config) -> list[str]:
    """List the model of each server that the run starts, by the number of the server's role."""
    models = filter(is_served, teachers_of(config))
    return [model for model in models for _ in range(config.teacher.replicas)]


def teacher_devices(config: Config) -> int:
    return len(teacher_servers(config)) * config.teacher.tensor_parallel


def rename_teachers(config: Config, rename: Callable[[str], str]) -> None:
    """Replace each teacher in settings that are not yet frozen."""
    config.algo.teacher = config.algo.teacher and rename(config.algo.teacher)
    for source in config.data.entries():
        source.teacher = source.teacher and rename(source.teacher)


def as_teachers_engine(config: Config) -> Config:
    """Return settings whose `rollout` section describes a teacher's SGLang server."""
    config = config.model_copy(deep=True)
    config.rollout.tensor_parallel = config.teacher.tensor_parallel
    config.rollout.sglang_args = config.teacher.sglang_args
    config.learner.replay_routing, config.weights.cache = False, "recompute"
    return config
