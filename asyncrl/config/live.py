"""The few settings that `asyncrl set` may change while a run is live."""

from typing import Self

from msgspec import Struct

from asyncrl.config.schema import Config, Lead, Overdue

# For each field of `LiveSettings`, the setting that gives its first value.
LIVE_KEYS = {
    "replicas": "rollout.replicas",
    "max_lag": "staleness.max_lag",
    "lead": "staleness.lead",
    "min_ess": "staleness.min_ess",
    "publish_every": "staleness.publish_every",
    "overdue": "staleness.overdue",
    "lr": "learner.lr",
}


class LiveSettings(Struct, frozen=True):
    """This record holds the values that are now in force.

    The queue owns the record, checkpoints it, and passes it to the learner. A role reads these
    values from here, because its `Config` keeps those that it started with.
    """

    replicas: int
    max_lag: int
    publish_every: int
    overdue: Overdue
    lr: float
    # Older checkpoints lack these.
    lead: Lead = "auto"
    min_ess: float | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**{field: config.value_of(key) for field, key in LIVE_KEYS.items()})
