"""This module turns whatever a reward returned into scores."""

import math
import numbers
from typing import Any

from asyncrl.tasks.rewards.response import Score, valid_text

TOTALS = ("score", "overall", "reward", "rewards")  # the key of the reward itself in a mapping


def as_score(result: Any, name: str, may_abstain: bool = False) -> Score:
    """Turn what a reward returned into a `Score`. With `may_abstain`, None is allowed."""
    value, details = _only(result), {}
    if isinstance(value, tuple) and len(value) == 2:  # OAT's graders put the details first
        first, second = map(_only, value)
        value, details = (second, first) if isinstance(first, dict) else (first, second)
    elif isinstance(value, dict):
        total = next((key for key in TOTALS if key in value), None)
        details = {key: part for key, part in value.items() if key != total}
        value = _only(value.get(total, value))
    if value is None and may_abstain:
        return Score(None)
    if not isinstance(value, numbers.Number) or isinstance(value, complex):
        raise TypeError(f"{name} returned {result!r}, not a number or a dict with a score")
    return Score(_as_float(value), numbers_in(details))


def as_scores(result: Any, count: int, name: str, may_abstain: bool) -> list[Score]:
    """Turn what a reward returned for a batch of so many responses into a score for each."""
    if count == 1:
        return [as_score(result, name, may_abstain)]
    whole = result
    if isinstance(result, dict):
        whole = next((result[key] for key in TOTALS if key in result), None)
    parts = whole if isinstance(whole, tuple) else [whole]
    if not any(_has_length(part, count) for part in parts):
        raise TypeError(f"{name} returned {result!r}, not a list of {count} rewards")
    return [as_score(_entry(result, place, count), name, may_abstain) for place in range(count)]


def _entry(value: Any, place: int, count: int) -> Any:
    """Return one response's part of a result, whose lists have an entry for every response."""
    if isinstance(value, dict):
        return {key: _entry(part, place, count) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_entry(part, place, count) for part in value)
    return value[place] if _has_length(value, count) else value


def _has_length(value: Any, count: int) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    return isinstance(value, list) and len(value) == count


def _only(value: Any) -> Any:
    """Return the one entry of a batch of one, as a plain value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return _only(value[0]) if isinstance(value, list) and len(value) == 1 else value


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # an int or a fraction beyond the range of floats
        return math.inf if number > 0 else -math.inf


def numbers_in(details: Any) -> dict[str, float]:
    found = {}
    for key, part in details.items() if isinstance(details, dict) else []:
        if isinstance(value := _only(part), numbers.Real):
            found[valid_text(str(key))] = _as_float(value)
        else:
            found |= numbers_in(value)
    return found
