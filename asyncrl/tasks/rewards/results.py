"""This module turns whatever a reward returned into scores."""

import math
import numbers
from typing import Any

from asyncrl.tasks.rewards.response import Response, Score, valid_text
from asyncrl.trajectory import LARGEST_SCORE

TOTALS = ("score", "overall", "reward", "rewards")  # the key of the reward itself in a mapping
PLACED = ("token_rewards", "turn_rewards")  # A list under these keys says what earned the reward.


def as_score(result: Any, name: str, may_abstain: bool = False) -> Score:
    """Turn what a reward returned into a `Score`. With `may_abstain`, None is allowed."""
    whole = _only(result)
    value, details = whole, {}
    if isinstance(value, tuple) and len(value) == 2:  # OAT's graders put the details first
        first, second = map(_only, value)
        value, details = (second, first) if isinstance(first, dict) else (first, second)
    elif isinstance(value, dict):
        total = next((key for key in TOTALS if key in value), None)
        details = {key: part for key, part in value.items() if key != total}
        value = _only(value.get(total, value))
    placed, details = split_off_placed(details, name)
    if placed and (value is None or value is whole):
        value = sum(map(sum, placed.values()))
    if value is None and may_abstain:
        return Score(None)
    if not isinstance(value, numbers.Number) or isinstance(value, complex):
        raise TypeError(f"{name} returned {result!r}, not a number or a dict with a score")
    by_token, by_turn = map(placed.get, PLACED)
    return Score(_as_float(value), numbers_in(details), by_token, by_turn)


def as_scores(result: Any, count: int, name: str, may_abstain: bool) -> list[Score]:
    """Turn what a reward returned for a batch of so many responses into a score for each."""
    whole = result
    if isinstance(result, dict):
        keys = TOTALS if count == 1 else (*TOTALS, *PLACED)
        whole = next((result[key] for key in keys if key in result), None)
    parts = whole if isinstance(whole, tuple) else [whole]
    if not any(_has_length(part, count) for part in parts):
        if count == 1:
            return [as_score(result, name, may_abstain)]
        raise TypeError(f"{name} returned {result!r}, not a list of {count} rewards")
    return [as_score(_entry(result, place, count), name, may_abstain) for place in range(count)]


def split_off_placed(details: Any, name: str) -> tuple[dict[str, list[float]], dict[Any, Any]]:
    """Split a mapping into its lists of rewards for tokens and turns, and its other entries."""
    placed, others = {}, dict(details) if isinstance(details, dict) else {}
    for key in PLACED:
        values = _plain(others.get(key))
        if not isinstance(values, list | tuple):
            continue  # A number under such a key is a sub-score.
        values = list(map(_plain, values))
        if len(values) == 1 and isinstance(values[0], list | tuple):  # a batch of one
            values = list(map(_plain, values[0]))
        if wrong := [value for value in values if not isinstance(value, numbers.Real)]:
            raise TypeError(f"{name} returned {key} with {wrong[0]!r:.200}, which is not a number.")
        placed[key] = list(map(_as_float, values))
        del others[key]
    return placed, others


def check_placed(score: Score, response: Response, name: str) -> Score:
    """Return the score, unless its rewards for tokens or turns cannot be those of the response."""
    for unit, values, count in (
        ("token", score.token_rewards, len(response.tokens)),
        ("turn", score.turn_rewards, response.ended_turns),
    ):
        if values is None:
            continue
        if count and len(values) != count:  # `asyncrl score` may leave a response untokenised
            raise ValueError(
                f"{name} returned {len(values)} {unit}_rewards, but the response needs {count}, "
                f"one for each {unit}."
            )
        if wrong := [value for value in values if not abs(value) <= LARGEST_SCORE]:
            raise ValueError(
                f"{name} returned {unit}_rewards with {wrong[0]}, which is not finite in float32."
            )
    return score


def _entry(value: Any, place: int, count: int) -> Any:
    """Return one response's part of a result, whose lists have an entry for every response."""
    if isinstance(value, dict):
        return {key: _entry(part, place, count) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_entry(part, place, count) for part in value)
    return _plain(value)[place] if _has_length(value, count) else value


def _has_length(value: Any, count: int) -> bool:
    value = _plain(value)
    return isinstance(value, list) and len(value) == count


def _plain(value: Any) -> Any:
    """Turn an array or a tensor into a list, or into a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def _only(value: Any) -> Any:
    """Return the one entry of a batch of one, as a plain value."""
    value = _plain(value)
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
