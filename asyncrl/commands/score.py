"""`asyncrl score` scores a file of responses, with the workers and arguments of a real run."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.reward import RewardSettings
from asyncrl.config.sources import SourceTask
from asyncrl.config.task import DataSource, EvalSet, EvalSettings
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
from asyncrl.tasks.data.rows import Row, encode_row
from asyncrl.tasks.data.table import SourceInfo, reference_of
from asyncrl.tasks.rewards.load import check_reward, group_pool, needs_answer, reward_pool
from asyncrl.tasks.rewards.parameters import TOKEN_NAMES
from asyncrl.tasks.rewards.response import OPENS_THINKING, Response
from asyncrl.tasks.rewards.terms import is_url
from asyncrl.tasks.workers.process import CallResult

IN_FLIGHT = 256


def score_file(
    file: str, config: Config, say: Callable[[str], None]
) -> Iterator[tuple[str, CallResult]]:
    """Check every row of the file, and then yield each row's place and result, in their order."""
    path = resolve_source("FILE", file)
    rows = list(read_rows(path, True, _names_a_response))
    if not rows:
        raise ConfigError(f"{path} has no rows.")
    tasks = _tasks_by_label(path, config)
    labels = [_label_of(row, where, tasks) for where, row in rows]
    results = {}
    for label, count in Counter(labels).items():
        own = [row for row, its in zip(rows, labels, strict=True) if its == label]
        results[label] = _score_task(own, tasks[label], config, say)
        if list(tasks) != [None]:
            say(f"{count} rows get the reward of {'the run' if label is None else label}.")
    return zip([where for where, _ in rows], _merged(results, labels), strict=True)


def _tasks_by_label(path: str, config: Config) -> dict[str | None, SourceTask]:
    """A row's `source` counts only if sources have sections of their own. None is the run."""
    data, tasks = config.data, dict[str | None, SourceTask]()
    sources = [*data.train_sources(), *data.eval_sets(EvalSettings())]
    has_own = [config.task_of(source).has_own_sections for source in sources]
    for source in sources if any(has_own) else []:
        name = source.name or Path(source.path).stem  # This is a row's default `data_source`.
        of_the_file = source.model_copy(update={"path": path, "name": name})
        tasks.setdefault(source.label, config.task_of(of_the_file, isinstance(source, EvalSet)))
    if config.reward.fn is not None or not all(has_own):
        plain = DataSource(path=path, prompt_key=data.prompt_key, answer_key=data.answer_key)
        tasks[None] = config.task_of(plain)
    return tasks


def _label_of(row: Row, where: str, tasks: dict[str | None, SourceTask]) -> str | None:
    if (named := str(row.get("source"))) in tasks:
        return named
    if None not in tasks and len(tasks) > 1:
        raise ConfigError(
            f"{where}: each source has its own reward, so the row needs a column source with one "
            f"of {', '.join(map(str, tasks))}. Or set reward.fn for rows without one."
        )
    return None if None in tasks else next(iter(tasks))


def _merged(
    results: dict[str | None, Generator[CallResult, None, None]], labels: list[str | None]
) -> Iterator[CallResult]:
    """Take each row's result from its source's scorer, and close all scorers at the end."""
    with ExitStack() as stack:
        for each in results.values():
            stack.enter_context(closing(each))
        yield from (next(results[label]) for label in labels)


def _score_task(
    rows: list[tuple[str, Row]], task: SourceTask, config: Config, say: Callable[[str], None]
) -> Generator[CallResult, None, None]:
    """Check the rows at once. They are scored when the first result is asked for."""
    responses, reward = _responses_in(rows, task, config), task.reward
    parameters = check_reward(reward, list(responses[0].reference["row"])).parameters
    built_in = {term.fn for term in reward.terms()}
    sends_tokens = any(is_url(x.fn) and "also_send" in x.args for x in reward.terms())
    if parameters & TOKEN_NAMES or "overlong" in built_in or sends_tokens:
        encode = open_tokenizer(config.model).encode
        responses = [replace(x, tokens=encode(x.text, add_special_tokens=False)) for x in responses]
    if "format" in built_in and any(_closes_unopened_thinking(x.text) for x in responses):
        opening = _template_opening(config, say)
        responses = [replace(x, prompt_text=x.prompt_text + opening) for x in responses]
    score = _score_groups if reward.scores_groups else _score
    return score(responses, reward, config.faults.start_s, say)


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
    responses: list[Response], reward: RewardSettings, start_s: float, say: Callable[[str], None]
) -> Generator[CallResult, None, None]:
    """Score the rows that have the same prompt and answer together."""
    groups = defaultdict(list)
    for number, response in enumerate(responses):
        groups[json.dumps([response.reference["prompt"], response.answer])].append(number)
    with (
        closing(reward_pool(reward, start_s, say=say)) as scorer,
        closing(group_pool(reward, start_s, scorer)) as pool,
    ):
        pending: dict[int, tuple[Future[CallResult], int]] = {}
        for numbers in groups.values():
            future = pool.submit([responses[number] for number in numbers])
            pending |= {number: (future, place) for place, number in enumerate(numbers)}
        for _, (future, place) in sorted(pending.items()):
            result = future.result()
            yield replace(result, value=result.value and result.value[place])


def _score(
    responses: list[Response], reward: RewardSettings, start_s: float, say: Callable[[str], None]
) -> Generator[CallResult, None, None]:
    futures: deque[Future[CallResult]] = deque()
    most = max(IN_FLIGHT, 2 * reward.request_limit())
    with closing(reward_pool(reward, start_s, say=say)) as pool:
        for response in responses:
            futures.append(pool.submit(response))
            if len(futures) > most:
                yield futures.popleft().result()
        for future in futures:
            yield future.result()


def _responses_in(rows: list[tuple[str, Row]], task: SourceTask, config: Config) -> list[Response]:
    source, needed = task.source, {"answer"} if needs_answer(task.reward) else set()
    needed |= {"prompt" for term in task.reward.terms() if term.fn == "compare"}
    use = ColumnUse(needed, ignored=config.data.ignore_columns)
    responses, info, name = [], None, source.name or Path(source.path).stem
    for where, row in rows:
        info = info or SourceInfo(source.path, name, find_columns(row, where, source, use))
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
        if "answer" in needed and reference["answer"] in (None, "", []):
            raise ConfigError(f"{where}: {info.columns.answer} is missing or empty.")
        prompt, limit = reference["prompt"], config.rollout.max_new_tokens
        prompt_text = prompt[-1]["content"] if prompt and isinstance(prompt, list) else prompt or ""
        responses.append(Response(text, reference, prompt_text, max_new_tokens=limit))
    return responses


def _names_a_response(cells: list[str]) -> bool:
    return bool(find_column(dict.fromkeys(cells), "response"))
