"""A user's reward is called as verl, EasyR1, TRL, slime, OAT or OpenRLHF would, by its parameters.

Functions that take a batch get a batch of one, so that a slow response holds up no other.
"""

import contextlib
import inspect
import json
import math
import numbers
import sys
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.tasks.rewards.response import Response, Score, valid_text
from asyncrl.tasks.workers.process import awaited_result

VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
TOTALS = ("score", "overall", "reward", "rewards")  # the key of the reward itself in a mapping

# The parameters that carry the response. A function must take one.
CARRIERS: dict[tuple[str, ...], Callable[[Response], Any]] = {
    ("solution_str", "response", "model_response", "predict", "predict_str"): lambda r: r.text,
    ("responses", "predicts"): lambda r: [r.text],
    ("reward_input",): lambda r: _reward_input(r),
    ("reward_inputs",): lambda r: [_reward_input(r)],
    ("sample",): lambda r: _sample(r),
    ("samples",): lambda r: [_sample(r)],
    ("queries",): lambda r: [r.prompt_text + r.text],
}
OTHERS: dict[tuple[str, ...], Callable[[Response], Any]] = {
    ("ground_truth", "gt_answer", "answer"): lambda r: r.answer,
    ("ground_truths", "references", "labels"): lambda r: [r.answer],
    ("inputs", "prompts"): lambda r: [r.prompt_text],
    ("prompt",): lambda r: r.reference["prompt"],
    ("row",): lambda r: r.reference["row"],
    ("data_source",): lambda r: r.reference["data_source"],
    ("extra_info",): lambda r: _with_columns(r, "extra_info") | {"num_turns": r.turns},
}
GETTERS = {name: get for names, get in (CARRIERS | OTHERS).items() for name in names}
TOKEN_CARRIERS = ("completion_ids", "reward_input", "reward_inputs", "sample", "samples")
ANSWER_CARRIERS = (
    *("ground_truth", "gt_answer", "answer", "ground_truths", "references", "labels"),
    *("reward_input", "reward_inputs"),
)
TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def adapt(
    function: Any, name: str, args: dict[str, Any], columns: Collection[str] | None
) -> Callable[[Response], Score]:
    """Wrap a user's reward so that it takes a `Response` and returns a `Score`.

    Given the data's `columns`, this also checks that every parameter can be filled.
    """
    if inspect.isclass(function):  # OAT's oracles
        try:
            instance, args = function(**args), {}
        except Exception as error:
            raise ConfigError(f"reward.fn: creating {name} raised {error!r}.") from None
        function = getattr(instance, "get_reward", instance)
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    is_slime = "args" in named and bool({"sample", "samples"} & named.keys())
    if is_slime:
        args = {"args": SimpleNamespace(**args)}
    _check(name, named, takes_any, args, columns)

    def reward(response: Response) -> Score:
        logged: dict[str, Any] = {}
        if _is_trl(named):
            given = _trl_arguments(response, logged)
            given = {key: given[key] for key in given if takes_any or key in named}
        else:
            row = response.reference["row"]
            wanted = [*named, *VERL] if takes_any and _is_verl(named) else named
            # verl's own functions have score=1.0, which a column of that name must not replace.
            given = {key: row[key] for key in named if key in row and _is_open(named[key])}
            given |= {key: GETTERS[key](response) for key in wanted if key in GETTERS}
        result = awaited_result(function(**given | args))
        score = as_score(result, name, may_abstain=_is_trl(named))
        return Score(score.reward, _numbers_in(logged) | score.parts)

    return reward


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
    return Score(_as_float(value), _numbers_in(details))


def _check(
    name: str,
    named: dict[str, inspect.Parameter],
    takes_any: bool,
    args: dict[str, Any],
    columns: Collection[str] | None,
) -> None:
    carriers = [key for keys in CARRIERS for key in keys] + ["completions", "completion_ids"]
    if not (named.keys() & carriers or takes_any):
        raise ConfigError(f"reward.fn: {name} must take one of {', '.join(carriers)}.")
    if not takes_any and (unknown := args.keys() - named.keys()):
        raise ConfigError(f"reward.args: {name} does not take {', '.join(sorted(unknown))}.")
    known = {*(TRL if _is_trl(named) else GETTERS), *args, *(columns or [])}
    missing = [key for key, p in named.items() if p.default is p.empty and key not in known]
    if missing and columns is not None:
        raise ConfigError(
            f"reward.fn: {name} needs {', '.join(missing)}, which is neither in reward.args nor "
            f"among the columns {', '.join(columns)}."
        )


def _is_open(parameter: inspect.Parameter) -> bool:
    """Return whether a parameter has no default of its own, so that a column may fill it."""
    return parameter.default is parameter.empty or parameter.default is None


def _is_trl(named: Collection[str]) -> bool:
    return "completions" in named or "completion_ids" in named


def _is_verl(named: Collection[str]) -> bool:
    return not any(key in named for keys in CARRIERS for key in keys if key != "solution_str")


def _trl_arguments(response: Response, logged: dict[str, Any]) -> dict[str, Any]:
    prompt, completion = response.reference["prompt"], response.text
    is_chat = isinstance(prompt, list)
    return {key: [value] for key, value in response.reference["row"].items() if key != "prompt"} | {
        "prompts": [prompt],
        "completions": [[{"role": "assistant", "content": completion}] if is_chat else completion],
        "completion_ids": [response.tokens],
        "trainer_state": None,
        "log_metric": lambda name, value: logged.update({name: value}),
        "log_extra": lambda *_, **__: None,
    }


def _reward_input(response: Response) -> dict[str, Any]:
    length = len(response.tokens)
    return {"response": response.text, "response_length": length, "ground_truth": response.answer}


def _sample(response: Response) -> Any:
    """Return the response as slime's sample.

    It is of slime's own class if the user's file has imported that, since many functions check.
    """
    slime = sys.modules.get("slime.utils.types")
    sample = slime.Sample() if slime else SimpleNamespace(index=None, reward=None)
    status = "truncated" if response.finish == "length" else "completed"
    sample.status = slime.Sample.Status(status) if slime else status
    sample.prompt, sample.response = response.prompt_text, response.text
    sample.tokens = response.prompt_tokens + response.tokens
    sample.response_length = len(response.tokens)
    sample.label, sample.metadata = response.answer, _with_columns(response, "metadata")
    return sample


def _with_columns(response: Response, column: str) -> dict[str, Any]:
    """Return the entries of that column's mapping, on top of the row's other columns."""
    row = response.reference["row"]
    own = row.get(column)
    if isinstance(own, str):
        with contextlib.suppress(ValueError):
            own = json.loads(own)
    if not isinstance(own, dict):
        own = {} if own is None else {column: own}
    left_out = (column, response.reference["prompt_key"])
    return {key: value for key, value in row.items() if key not in left_out} | own


def _only(value: Any) -> Any:
    """Return the one entry of a batch of one, as a plain value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return _only(value[0]) if isinstance(value, list) and len(value) == 1 else value


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # an int or a fraction beyond the range of floats
        return math.inf if number > 0 else -math.inf


def _numbers_in(details: Any) -> dict[str, float]:
    found = {}
    for key, part in details.items() if isinstance(details, dict) else []:
        if isinstance(value := _only(part), numbers.Real):
            found[valid_text(str(key))] = _as_float(value)
        else:
            found |= _numbers_in(value)
    return found
