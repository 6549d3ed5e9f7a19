"""This module decides, by their names, what the parameters of a user's reward are given.

The names are those of verl, EasyR1, TRL, slime, OAT, OpenRLHF and AReaL.
"""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from asyncrl.tasks.rewards.response import Response

Getter = Callable[[Response], Any]


def _by_name(getters: dict[str, Getter]) -> dict[str, Getter]:
    return {name: get for names, get in getters.items() for name in names.split()}


# A parameter with one of these names always gets that value. A function for batches gets a list.
SINGLE = _by_name(
    {
        "solution_str response model_response predict predict_str": lambda r: r.text,
        "reward_input": lambda r: _reward_input(r),
        "sample": lambda r: _sample(r),
        "ground_truth gt_answer answer": lambda r: r.answer,
        "prompt": lambda r: r.reference["prompt"],
        "row": lambda r: r.reference["row"],
        "data_source": lambda r: r.reference["data_source"],
        "extra_info": lambda r: _with_columns(r, "extra_info") | {"num_turns": r.turns},
    }
)
BATCH = _by_name(
    {
        "responses predicts": SINGLE["response"],
        "reward_inputs": SINGLE["reward_input"],
        "samples": SINGLE["sample"],
        "queries": lambda r: r.prompt_text + r.text,
        "ground_truths references labels": SINGLE["answer"],
        "inputs prompts": lambda r: r.prompt_text,
    }
)
BATCH_CARRIERS = {"responses", "predicts", "reward_inputs", "samples", "queries"}
CARRIERS = (
    *("solution_str", "response", "model_response", "predict", "predict_str"),
    *("reward_input", "sample", *sorted(BATCH_CARRIERS), "completions", "completion_ids"),
)
EPISODE = "episode"  # This parameter gets the messages, unless the row has such a column.
VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH = ("data_sources", "ground_truths", "extra_infos")
TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
AREAL = _by_name(
    {
        "prompt": lambda r: r.prompt_text,
        "completions completion": SINGLE["response"],
        "prompt_ids": lambda r: r.prompt_tokens,
        "completion_ids": lambda r: r.tokens,
        "answer": SINGLE["answer"],
    }
)

# These names are less telling, so they fill only a parameter that has no default.
OTHER_RESPONSES = (
    *("completion", "model_output", "llm_solution", "model_solution", "model_answer", "output"),
    *("prediction", "pred", "generation", "given_answer", "response_str", "response_text"),
)
OTHER_BATCHES = ("solution_strs", "predict_strs", "model_outputs", "predictions", "outputs")
OTHER_ANSWERS = (
    *("label", "target", "reference", "solution", "gold", "gt", "gold_answer", "true_answer"),
    *("correct_answer", "expected_answer", "reference_answer", "golden_answers", "test_cases"),
)
OTHER_LISTS = _by_name(
    {
        "answers gt_answers targets solutions": SINGLE["answer"],
        "data_sources": SINGLE["data_source"],
        "extra_infos": SINGLE["extra_info"],
    }
)
TOKEN_NAMES = {"completion_ids", "reward_input", "reward_inputs", "sample", "samples"}
ANSWER_NAMES = {
    *("reward_input", "reward_inputs"),
    *(name for name, get in (SINGLE | BATCH).items() if get is SINGLE["answer"]),
}


@dataclass(frozen=True)
class Parameters:
    """These are the parameters of a reward function."""

    named: dict[str, inspect.Parameter]
    takes_any: bool  # the function has **kwargs

    @property
    def required(self) -> list[str]:
        return [name for name, each in self.named.items() if each.default is each.empty]

    @property
    def carrier(self) -> str | None:
        """This parameter gets the response. With none, only **kwargs could get it."""
        others = [name for name in (*OTHER_RESPONSES, *OTHER_BATCHES) if name in self.required]
        named = [name for name in (*CARRIERS, "solution_strs") if name in self.named]
        return next(iter(named + others), None)

    @property
    def can_take_response(self) -> bool:
        return self.carrier is not None or self.takes_any or self.takes_episode

    @property
    def takes_episode(self) -> bool:
        return EPISODE in self.named and _is_open(self.named[EPISODE])

    @property
    def is_areal(self) -> bool:
        return {"prompt_ids", "completion_ids", "prompt"} <= set(self.required)

    @property
    def is_trl(self) -> bool:
        return bool({"completions", "completion_ids"} & self.named.keys()) and not self.is_areal

    @property
    def takes_batch(self) -> bool:
        return self.is_trl or self.carrier in BATCH_CARRIERS or self.carrier in OTHER_BATCHES


def parameters_of(function: Callable[..., Any]) -> Parameters:
    found = inspect.signature(function).parameters.values()
    named = {p.name: p for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return Parameters(named, takes_any=any(p.kind is p.VAR_KEYWORD for p in found))


def unfilled(parameters: Parameters, columns: Collection[str]) -> list[str]:
    """List the parameters without a default that get nothing from a row with these columns."""
    known = {*SINGLE, *BATCH, *OTHER_ANSWERS, *OTHER_LISTS, parameters.carrier}
    if parameters.is_trl or parameters.is_areal:
        known = {*(TRL if parameters.is_trl else AREAL)}
    known |= {EPISODE, *columns}
    return [name for name in parameters.required if name not in known]


def episode_argument(parameters: Parameters, responses: list[Response]) -> dict[str, Any]:
    """Return `episode` for a function of any form that names it. One for batches gets a list."""
    if not parameters.takes_episode or EPISODE in responses[0].reference["row"]:
        return {}
    episodes = [response.episode for response in responses]
    return {EPISODE: episodes if parameters.takes_batch else episodes[0]}


def arguments_for(parameters: Parameters, responses: list[Response]) -> dict[str, Any]:
    """Return the arguments of a function that is not TRL's. Only one for batches gets several."""
    first, named, carrier = responses[0], parameters.named, parameters.carrier
    row = first.reference["row"]
    if parameters.is_areal:
        given = row | {name: get(first) for name, get in AREAL.items()}
        return {name: given[name] for name in given if parameters.takes_any or name in named}

    given = {}
    for name in parameters.required:
        if name in OTHER_ANSWERS:
            given[name] = first.answer
        elif name in OTHER_LISTS:
            values = list(map(OTHER_LISTS[name], responses))
            given[name] = values if parameters.takes_batch else values[0]
    # verl's own functions have score=1.0, which a column of that name must not replace.
    given |= {name: row[name] for name in named if name in row and _is_open(named[name])}
    if parameters.takes_any and carrier in row and carrier not in CARRIERS:
        carrier = None  # the function reads that column, and finds the response in its **kwargs
    elif carrier in OTHER_BATCHES:
        lists = [name for name in named if name in OTHER_LISTS and _is_open(named[name])]
        given |= {name: list(map(OTHER_LISTS[name], responses)) for name in lists}
        given[carrier] = [response.text for response in responses]
        for name in VERL_BATCH if parameters.takes_any and carrier == "solution_strs" else ():
            given[name] = list(map((BATCH | OTHER_LISTS)[name], responses))
    elif carrier in OTHER_RESPONSES:
        given[carrier] = first.text

    is_verl = parameters.takes_any and carrier in (None, "solution_str", *OTHER_RESPONSES)
    for name in [*named, *VERL] if is_verl else named:
        if name in SINGLE:
            given[name] = SINGLE[name](first)
        elif name in BATCH:
            given[name] = list(map(BATCH[name], responses))
    return given


def trl_arguments(responses: list[Response], as_chats: bool) -> dict[str, Any]:
    """Return a list for each of TRL's arguments and each column. A chat's reply is a message."""
    columns = [name for name in responses[0].reference["row"] if name != "prompt"]
    given = {name: [each.reference["row"].get(name) for each in responses] for name in columns}
    is_chat = as_chats or isinstance(responses[0].reference["prompt"], list)
    replies = [[{"role": "assistant", "content": r.text}] if is_chat else r.text for r in responses]
    return given | {
        "prompts": [r.chat if is_chat else r.reference["prompt"] for r in responses],
        "completions": replies,
        "completion_ids": [response.tokens for response in responses],
    }


def _is_open(parameter: inspect.Parameter) -> bool:
    """Return whether a parameter has no default of its own, so that a column may fill it."""
    return parameter.default is parameter.empty or parameter.default is None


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
