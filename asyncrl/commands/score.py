"""`asyncrl score` scores a file of responses, with the workers and arguments of a real run."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.models.source import open_tokenizer
from asyncrl.tasks.data.columns import as_prompt, find_column, find_columns, value_at
from asyncrl.tasks.data.files import read_rows, resolve_source
from asyncrl.tasks.data.rows import encode_row
from asyncrl.tasks.data.table import SourceInfo, reference_of
from asyncrl.tasks.rewards.load import check_reward, needs_answer, reward_pool, uses_tokens
from asyncrl.tasks.rewards.response import Response
from asyncrl.tasks.workers.process import CallResult

IN_FLIGHT = 256


def score_file(file: str, config: Config, say: Callable[[str], None]) -> Iterator[CallResult]:
    """Check every row of the file, and then yield the rows' results in their order."""
    responses = _read_responses(resolve_source("FILE", file), config)
    check_reward(config.reward, list(responses[0].reference["row"]))
    return _score(responses, config, say)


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


def _read_responses(path: str, config: Config) -> list[Response]:
    source = DataSource(
        path=path, prompt_key=config.data.prompt_key, answer_key=config.data.answer_key
    )
    needed = {"answer"} if needs_answer(config.reward) else set()
    tokenizer = open_tokenizer(config.model) if uses_tokens(config.reward) else None
    responses, info = [], None
    for where, row in read_rows(path, True, _names_a_response):
        row = json.loads(encode_row(row, where))
        info = info or SourceInfo(path, Path(path).stem, find_columns(row, where, source, needed))
        text = value_at(row, next(iter(find_column(row, "response")), None))
        if not isinstance(text, str):
            raise ConfigError(f"{where} needs text in a column named response.")
        reference = reference_of(row, info)
        if needed and reference["answer"] in (None, ""):
            raise ConfigError(f"{where}: {info.columns.answer} is missing or empty.")
        try:
            prompt = reference["prompt"] = reference["prompt"] and as_prompt(reference["prompt"])
        except ValueError as error:
            raise ConfigError(f"{where}: {info.columns.prompt} {error}.") from None
        prompt_text = prompt[-1]["content"] if isinstance(prompt, list) else prompt or ""
        tokens = tokenizer(text, add_special_tokens=False)["input_ids"] if tokenizer else []
        limit = config.rollout.max_new_tokens
        responses.append(Response(text, reference, prompt_text, tokens, limit))
    if not responses:
        raise ConfigError(f"{path} has no rows.")
    return responses


def _names_a_response(cells: list[str]) -> bool:
    return bool(find_column(dict.fromkeys(cells), "response"))
