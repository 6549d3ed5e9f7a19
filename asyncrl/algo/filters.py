"""The filter decides which groups are worth training on."""

import statistics
from collections.abc import Sequence

from asyncrl.config.task import FilterSettings


def passes(scores: Sequence[float], settings: FilterSettings) -> bool:
    """Say whether a group with these scores is kept."""
    if settings.keep == "varied":  # DAPO's dynamic sampling
        return min(scores) != max(scores)
    if settings.keep == "range":  # EasyR1's online filtering
        return settings.low < statistics.fmean(scores) < settings.high
    return True
