"""From a group's rewards to its advantages."""

import statistics
from collections.abc import Sequence

EPSILON = 1e-6


def grpo(rewards: Sequence[float]) -> list[float]:
    """(reward - mean) / (sample standard deviation + 1e-6); exactly zero if all are equal."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    spread = statistics.stdev(rewards) + EPSILON
    return [(reward - mean) / spread for reward in rewards]
