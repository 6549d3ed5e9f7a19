"""The few settings that `asyncrl set` may change while a run is live."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from asyncrl.config.schema import Config
from asyncrl.config.staleness import Lead, Overdue
from asyncrl.config.supervised import is_unused

SourceWeights = tuple[float | None, ...]  # It is empty if no training source has a weight.

# For each field of `LiveSettings` but the weights, the setting that gives its first value.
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
    weights: SourceWeights = ()

    @classmethod
    def of(cls, config: Config) -> Self:
        values = {field: config.value_of(key) for field, key in LIVE_KEYS.items()}
        values["replicas"] = config.replicas
        weights = source_weights([source.weight for source in config.data.train_sources()])
        return cls(**values, weights=weights)


def source_weights(weights: Sequence[float | None]) -> SourceWeights:
    return tuple(weights) if any(weight is not None for weight in weights) else ()


def weight_keys(config: Config) -> list[str]:
    """Return the key of each listed training source's weight, by its name where possible."""
    sources = config.data.train if isinstance(config.data.train, list) else []
    return [
        f"data.train.{x.name if x.name and not set(x.name) & set('.=') else place}.weight"
        for place, x in enumerate(sources)
    ]


def live_keys(config: Config) -> dict[str, str]:
    """Map each key that may change in a live run to the key under which a change is recorded.

    An override finds a source by its name, or else by its place in the list.
    """
    keys = weight_keys(config)
    by_place = {f"data.train.{place}.weight": key for place, key in enumerate(keys)}
    fixed = [x for x in LIVE_KEYS.values() if not (config.is_supervised and is_unused(x))]
    return {key: key for key in fixed} | by_place | {key: key for key in keys}
