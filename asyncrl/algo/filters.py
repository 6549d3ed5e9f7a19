"""The filter decides which groups are worth training on."""

import inspect
import json
import reprlib
import statistics
import traceback
from collections.abc import Callable, Sequence

import numpy as np

from asyncrl.config.task import FilterSettings
from asyncrl.errors import ConfigError, RunError
from asyncrl.tasks.user_code import import_name
from asyncrl.trajectory import Group

OwnFilter = Callable[[Group], bool]


def passes(scores: Sequence[float], settings: FilterSettings) -> bool:
    """Say whether the built-in filter, if one is chosen, keeps a group with these scores."""
    if settings.keep == "varied":  # DAPO's dynamic sampling
        return min(scores) != max(scores)
    if settings.keep == "range":  # EasyR1's online filtering
        return settings.low < statistics.fmean(scores) < settings.high
    return True


def load_own_filter(settings: FilterSettings) -> OwnFilter:
    """Load the user's filter, which raises `RunError` if it fails. Without one, all groups pass."""
    if not settings.is_own:
        return lambda group: True
    function = import_name("filter.keep", settings.keep)
    try:
        inspect.signature(function).bind("rewards", "scores", "row")
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"filter.keep: {settings.keep} must take (rewards, scores, row): {error}."
        ) from None
    if inspect.iscoroutinefunction(function):
        raise ConfigError(f"filter.keep: {settings.keep} must be a plain function, not async.")

    def keeps(group: Group) -> bool:
        rewards = [response.reward for response in group.trajectories]
        scores = [dict(response.scores) for response in group.trajectories]
        try:
            answer = function(rewards, scores, json.loads(group.prompt.reference)["row"])
        except (Exception, SystemExit):
            raise RunError(f"filter.keep failed:\n{traceback.format_exc().strip()}") from None
        if not isinstance(answer, bool | np.bool_):
            raise RunError(f"filter.keep must return True or False, not {reprlib.repr(answer)}.")
        return bool(answer)

    return keeps
