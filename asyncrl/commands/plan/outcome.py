"""These records hold a simulation's input, its running counts and its result."""

from collections import defaultdict
from dataclasses import dataclass, field

from asyncrl.config.staleness import Lead, Overdue


@dataclass(frozen=True)
class Choice:
    """A choice is a split of the GPUs, with the settings that govern staleness."""

    replicas: int
    data_parallel: int
    max_lag: int
    overdue: Overdue
    lead: Lead = "auto"
    publish_every: int | None = None  # here and in `max_running`, None means as configured
    max_running: int | None = None
    colocated: bool = False  # the same GPUs sample and then train


@dataclass(frozen=True)
class Outcome:
    """An outcome is what a simulation predicts for one choice."""

    choice: Choice
    mean_lead: float
    step_s: float
    tokens_per_s: float  # counts only the tokens that reach the loss
    rollout_idle: float
    learner_idle: float
    lags: list[float]  # the share of those tokens at each lag
    tokens_wasted: float
    groups_overdue: float
    prompts_lost: float
    length_ratio: float  # the mean length of trained responses over that of all

    @property
    def mean_lag(self) -> float:
        return sum(lag * share for lag, share in enumerate(self.lags))


@dataclass
class Tally:
    """A tally holds the running counts from which an outcome is worked out."""

    since: float = 0.0
    rollout_busy_s: float = 0.0
    learner_busy_s: float = 0.0
    steps: int = 0
    leads: int = 0  # the sum of the leads over the steps
    tokens_by_lag: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    tokens_wasted: float = 0.0
    overdue: set[int] = field(default_factory=set)
    groups: int = 0
    groups_dropped: int = 0
    lengths: list[int] = field(default_factory=list)
    dropped_lengths: list[int] = field(default_factory=list)

    def outcome(self, choice: Choice, now: float) -> Outcome:
        seconds, tokens = now - self.since, sum(self.tokens_by_lag.values())
        groups, all_lengths = self.groups + self.groups_dropped, self.lengths + self.dropped_lengths
        lags = range(max(self.tokens_by_lag) + 1)
        return Outcome(
            choice,
            mean_lead=self.leads / self.steps,
            step_s=seconds / self.steps,
            tokens_per_s=tokens / seconds,
            rollout_idle=max(0.0, 1 - self.rollout_busy_s / choice.replicas / seconds),
            learner_idle=max(0.0, 1 - self.learner_busy_s / seconds),
            lags=[self.tokens_by_lag[lag] / tokens for lag in lags],
            tokens_wasted=self.tokens_wasted / (tokens + self.tokens_wasted),
            groups_overdue=len(self.overdue) / groups,
            prompts_lost=self.groups_dropped / groups,
            length_ratio=_mean(self.lengths) / _mean(all_lengths),
        )


def _mean(values: list[int]) -> float:
    return sum(values) / len(values)
