"""`asyncrl score` scores a file of responses, with the workers and arguments of a real run."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.models.source import open_tokenizer
from asyncrl.tasks.data.columns import (
    ColumnUse,
    check_equal_answers,
    find_column,
    find_columns,
    value_at,
    with_finite_answer,
    with_value,
)
from asyncrl.tasks.data.files import read_rows, resolve_source
from asyncrl.tasks.data.image_cells import with_marks
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import encode_row
from asyncrl.tasks.data.table import SourceInfo, reference_of
from asyncrl.tasks.rewards.load import check_reward, group_pool, needs_answer, reward_pool
from asyncrl.tasks.rewards.parameters import TOKEN_NAMES
from asyncrl.tasks.rewards.response import OPENS_THINKING, Response
from asyncrl.tasks.workers.process import CallResult

IN_FLIGHT = 256


def score_file(
    file: str, config: Config, say: Callable[[str], None]
) -> Iterator[tuple[str, CallResult]]:
    """Check every row of the file, and then yield each row's place and result, in their order."""
    places, responses = _read_responses(resolve_source("FILE", file), config)
    parameters = check_reward(config.reward, list(responses[0].reference["row"]))
    built_in = {term.fn for term in config.reward.terms()}
    if parameters & TOKEN_NAMES or "overlong" in built_in:
        encode = open_tokenizer(config.model).encode
        responses = [replace(x, tokens=encode(x.text, add_special_tokens=False)) for x in responses]
    if "format" in built_in and any(_closes_unopened_thinking(x.text) for x in responses):
        opening = _template_opening(config, say)
        responses = [replace(x, prompt_text=x.prompt_text + opening) for x in responses]
    score = _score_groups if config.reward.scores_groups else _score
    return zip(places, score(responses, config, say), strict=True)


def _closes_unopened_thinking(text: str) -> bool:
    return "</think>" in text and "<think>" not in text


def _template_opening(config: Config, say: Callable[[str], None]) -> str:
    """Return the <think> that the model's chat template writes before a response, if it does."""
    try:
        tokenizer = open_tokenizer(config.model)
    except ConfigError as error:
        say(f"format cannot tell whether the chat template opens the thinking. {error}")
        return ""
    if config.data.chat_template not in (None, "none"):
        tokenizer.chat_template = config.data.chat_template
    data = config.data.model_copy(update={"prompt_template": None})
    opening = OPENS_THINKING.search(Renderer(tokenizer, data, tools=[]).text("?", {}))
    return opening[0] if opening else ""


def _score_groups(
    responses: list[Response], config: Config, say: Callable[[str], None]
) -> Iterator[CallResult]:
    """Score the rows that have the same prompt and answer together."""
    groups, start_s = defaultdict(list), config.faults.start_s
    for number, response in enumerate(responses):
        groups[json.dumps([response.reference["prompt"], response.answer])].append(number)
    with (
        closing(reward_pool(config.reward, start_s, say=say)) as scorer,
        closing(group_pool(config.reward, start_s, scorer)) as pool,
    ):
        pending: dict[int, tuple[Future[CallResult], int]] = {}
        for numbers in groups.values():
            future = pool.submit([responses[number] for number in numbers])
            pending |= {number: (future, place) for place, number in enumerate(numbers)}
        for _, (future, place) in sorted(pending.items()):
            result = future.result()
            yield replace(result, value=result.value and result.value[place])


def _score(
    responses: list[Response], config: Config, say: Callable[[str], None]
) -> Iterator[CallResult]:
    futures: deque[Future[CallResult]] = deque()
    most = max(IN_FLIGHT, 2 * config.reward.request_limit())
    with closing(reward_pool(config.reward, config.faults.start_s, say=say)) as pool:
        for response in responses:
            futures.append(pool.submit(response))
            if len(futures) > most:
                yield futures.popleft().result()
        for future in futures:
            yield future.result()


def _read_responses(path: str, config: Config) -> tuple[list[str], list[Response]]:
    data = config.data
    source = DataSource(path=path, prompt_key=data.prompt_key, answer_key=data.answer_key)
    use = ColumnUse({"answer"} if needs_answer(config.reward) else (), ignored=data.ignore_columns)
    places, responses, info = [], [], None
    for where, row in read_rows(path, True, _names_a_response):
        info = info or SourceInfo(path, Path(path).stem, find_columns(row, where, source, use))
        marked, marks = with_marks(value_at(row, info.columns.prompt))
        if marks and info.columns.prompt:
            row = with_value(row, info.columns.prompt, marked)
        row = json.loads(encode_row(with_finite_answer(row, info.columns.answer), where))
        text = value_at(row, next(iter(find_column(row, "response")), None))
        if not isinstance(text, str):
            raise ConfigError(f"{where} needs text in a column named response.")
        check_equal_answers(row, where, info.columns)
        try:
            reference = reference_of(row, info)
        except ValueError as error:
            raise ConfigError(f"{where}: {info.columns.prompt} {error}.") from None
        if use.needed and reference["answer"] in (None, "", []):
            raise ConfigError(f"{where}: {info.columns.answer} is missing or empty.")
        prompt, limit = reference["prompt"], config.rollout.max_new_tokens
        prompt_text = prompt[-1]["content"] if prompt and isinstance(prompt, list) else prompt or ""
        places.append(where)
        responses.append(Response(text, reference, prompt_text, max_new_tokens=limit))
    if not responses:
        raise ConfigError(f"{path} has no rows.")
    return places, responses


def _names_a_response(cells: list[str]) -> bool:
    return bool(find_column(dict.fromkeys(cells), "response"))
