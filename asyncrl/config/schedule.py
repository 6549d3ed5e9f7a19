"""These functions say what happens at which step, since queue and learner must agree on that."""

import math

from asyncrl.config.live import LiveSettings
from asyncrl.config.schema import Config


def is_evaluated(config: Config, version: int) -> bool:
    every = config.eval.every_steps
    return every > 0 and (version % every == 0 or version == config.run.steps)


def is_published(config: Config, live: LiveSettings, version: int) -> bool:
    """Return whether this version's weights go to the replicas."""
    if version == config.run.steps or is_evaluated(config, version):
        return True
    return version % live.publish_every == 0


def is_saved(config: Config, version: int, seconds_since_save: float) -> bool:
    """Return whether this version gets a checkpoint."""
    settings = config.checkpoint
    by_steps = settings.every_steps > 0 and version % settings.every_steps == 0
    by_time = 0 < settings.every_minutes * 60 <= seconds_since_save
    # An evaluation needs its checkpoint: it may be the best, or be cut off and run again.
    return by_steps or by_time or is_evaluated(config, version) or version == config.run.steps


def round_up(steps: int, period: int) -> int:
    """Round `steps` up to a multiple of `period`."""
    return -(-steps // period) * period


def learning_rate(config: Config, peak: float, step: int) -> float:
    """Return the learning rate of a step, counted from 1.

    The rate reaches its floor only after the last step, so that every step learns.
    """
    settings = config.learner
    if step <= settings.warmup_steps:
        return peak * step / settings.warmup_steps
    decay_steps = max((settings.schedule_steps or config.run.steps) - settings.warmup_steps, 1)
    done = min((step - 1 - settings.warmup_steps) / decay_steps, 1.0)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * (1 - (1 - settings.min_lr_ratio) * (1 - left[settings.lr_schedule]))
