"""Each source is played and scored with its own `env` and `reward`, or else with the run's."""

from dataclasses import dataclass
from typing import Any

from asyncrl.config.env import EnvSettings
from asyncrl.config.reward import RewardSettings
from asyncrl.config.task import DataSource

OWN_SECTIONS = ("reward", "env")


@dataclass(frozen=True)
class SourceTask:
    """A source's task is the source together with the two sections that apply to it."""

    source: DataSource
    reward: RewardSettings  # Its `fn` is never unset.
    env: EnvSettings
    is_held_out: bool = False

    @property
    def has_own_sections(self) -> bool:
        return self.source.reward is not None or self.source.env is not None


def with_default_fn(reward: RewardSettings, env: EnvSettings) -> RewardSettings:
    """Return the reward with the function that it has beside this `env` if it names none."""
    if reward.fn is not None:
        return reward
    return reward.model_copy(update={"fn": "env" if env.driver else "math"})


def entries_in(data: dict[str, Any]) -> list[dict[str, Any]]:
    """List the entries of `train` and `eval` in a dump of the `data` section."""
    return [
        entry for key in ("train", "eval") if isinstance(data[key], list) for entry in data[key]
    ]


def take_own_sections(data: dict[str, Any]) -> list[Any]:
    """Remove the sources' sections, which may hold secrets, from a dump of `data`. Return them."""
    return [entry.pop(name) for entry in entries_in(data) for name in OWN_SECTIONS]
