"""Which versions are evaluated, published and saved. Queue and learner must agree on these."""

from asyncrl.config.schema import Config


def is_evaluated(config: Config, version: int) -> bool:
    every = config.eval.every_steps
    return every > 0 and (version % every == 0 or version == config.run.steps)


def is_published(config: Config, version: int) -> bool:
    if version == config.run.steps or is_evaluated(config, version):
        return True
    return version % config.staleness.publish_every == 0


def is_saved(config: Config, version: int, seconds_since_save: float) -> bool:
    settings = config.checkpoint
    by_steps = settings.every_steps > 0 and version % settings.every_steps == 0
    by_time = 0 < settings.every_minutes * 60 <= seconds_since_save
    # An evaluation needs its checkpoint: it may be the best, or be cut off and run again.
    return by_steps or by_time or is_evaluated(config, version) or version == config.run.steps
