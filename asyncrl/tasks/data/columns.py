"""This module decides which of a source's columns hold the prompt and the answer."""

import contextlib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.chats import STORED_CHAT, STORED_SHAREGPT, Chat, as_prompt, parse_stored
from asyncrl.tasks.data.rows import Row

# A run keeps the rules that it started with, so that it resumes on the same prompts and answers.
FIRST_RULES, CURRENT_RULES = 1, 2

PROMPT_NAMES = ("prompt", "question", "problem", "messages", "input", "query")
CHAT_NAMES = ("messages", "conversations", "conversation", "context_messages", "chat")
VERL_ANSWER = "reward_model.ground_truth"
ANSWER_NAMES = ("answer", VERL_ANSWER, "ground_truth", "label")
FINAL_ANSWER_NAMES = (
    *("final_answer", "expected_answer", "correct_answer", "gold_answer", "gt_answer"),
    *("reference_answer", "golden_answers", "answers"),
)
WORKED_ANSWER_NAMES = ("solution", "output")  # often beside a short answer, so they come later
VAGUE_ANSWER_NAMES = ("target", "reference")
# Supervised training takes the first kind that a row has, so a worked solution before its result.
RESPONSE_NAMES = (("completion", "response"), WORKED_ANSWER_NAMES, ("answer",), ("target",))


class Columns(Struct, frozen=True):
    """These name the columns that hold a source's prompts and answers, where it has such."""

    prompt: str | None
    answer: str | None
    prompt_input: str | None = None  # Alpaca's `input`, which follows its `instruction`
    equal_answers: tuple[str, ...] = ()  # other candidates, which every row must agree with
    rules: int = CURRENT_RULES
    left_alone: tuple[str, ...] = ()  # what `prompt_parts` is not to add to the prompt


@dataclass(frozen=True)
class ColumnUse:
    """This record says what a run does with the columns of its data."""

    needed: Collection[str]  # "prompt" and "answer", where a row cannot do without
    read: Collection[str] = ()  # names that a template, a reward or an environment reads
    ignored: Collection[str] = ()  # `data.ignore_columns`
    rules: int = CURRENT_RULES
    has_environment: bool = False  # which may make the prompt from any column


def value_at(row: Row, key: str | None) -> Any:
    """Return a column's value, or None.

    A dot in `key` enters a struct, unless the column's own name has the dot.
    """
    if key is None or key in row:
        return row.get(key)  # type: ignore[arg-type]
    outer, _, inner = key.partition(".")
    return value_at(row[outer], inner) if isinstance(row.get(outer), dict) else None


def prompt_of(row: Row, columns: Columns, keeps_keys: bool = False) -> str | Chat:
    """Return a row's prompt as text or as a chat, or raise ValueError as `as_prompt` does."""
    value = value_at(row, columns.prompt)
    if isinstance(value, str):
        if columns.rules > FIRST_RULES and STORED_SHAREGPT.match(value):
            value = parse_stored(value, "a chat")
        elif columns.prompt_input and row.get(columns.prompt_input) is not None:
            value = f"{value}\n\n{row[columns.prompt_input]}".rstrip()
    return as_prompt(value, keeps_keys)


def with_value(row: Row, key: str, value: Any) -> Row:
    """Return a copy of the row with another value in a column that `value_at` finds."""
    if key in row:
        return row | {key: value}
    outer, _, inner = key.partition(".")
    return row | {outer: with_value(row[outer], inner, value)}


def with_finite_answer(row: Row, key: str | None) -> Row:
    """Spell out an answer that is infinite, since JSON would hold it as null."""
    answer = value_at(row, key)
    if key is None or not (isinstance(answer, float) and math.isinf(answer)):
        return row
    return with_value(row, key, "Infinity" if answer > 0 else "-Infinity")


def names_a_prompt(cells: list[str], source: DataSource) -> bool:
    """Return whether one of these cells names the prompt's column, as a table's header does."""
    usual = (*PROMPT_NAMES, "conversations", "instruction")
    wanted = [source.prompt_key] if source.prompt_key else usual
    return bool(set(map(plain_name, cells)) & set(map(plain_name, wanted)))


def find_columns(row: Row, where: str, source: DataSource, use: ColumnUse) -> Columns:
    """Find the prompt's and the answer's columns, by the source's keys or by their usual names."""
    usual = {key: value for key, value in row.items() if key not in use.ignored}
    prompts = _chosen(row, where, "prompt_key", source.prompt_key)
    answers = _chosen(row, where, "answer_key", source.answer_key)
    prompt_input, equal_answers = None, []
    if use.rules == FIRST_RULES:
        prompts = prompts or _named(row, PROMPT_NAMES)
        answers = answers or _named(row, ANSWER_NAMES) or _named(row, WORKED_ANSWER_NAMES)
    else:
        if not prompts:
            prompts, prompt_input = _usual_prompts(usual, use)
        answers = answers or _usual_answers(usual, use)
        if len({answer_text(value_at(row, key)) for key in answers}) == 1:
            answers, equal_answers = answers[:1], answers[1:]
    for what, found in (("prompt", prompts), ("answer", answers)):
        if len(found) > 1:
            raise ConfigError(f"{where}: set data.{what}_key to one of {', '.join(found)}.")
    for what, found in (("prompt", prompts), ("answer", answers)):
        if not found and what in use.needed:
            raise ConfigError(
                f"{where}: found no {what} among the columns {', '.join(row)}. Set data.{what}_key."
            )
    prompt, answer = (next(iter(found), None) for found in (prompts, answers))
    return Columns(prompt, answer, prompt_input, tuple(equal_answers), use.rules)


def find_dialogue_columns(
    row: Row, where: str, source: DataSource, use: ColumnUse
) -> tuple[Columns, list[str]]:
    """Find supervised data's columns, and any doubts. Without an answer, the prompt is a chat."""
    usual = {key: value for key, value in row.items() if key not in use.ignored}
    prompts = _chosen(row, where, "prompt_key", source.prompt_key)
    responses, prompt_input = _chosen(row, where, "answer_key", source.answer_key), None
    if not prompts and not responses:
        prompts = [key for key in _named(usual, CHAT_NAMES) if _ends_with_reply(row[key])]
    if not prompts:
        prompts, prompt_input = _usual_prompts(usual, use)
    if not prompts:
        raise ConfigError(
            f"{where}: found no chat or prompt among the columns {', '.join(row)}. A row needs a "
            "chat, or a prompt and a response. data.prompt_key and data.answer_key name them."
        )
    if len(prompts) > 1:
        raise ConfigError(f"{where}: set data.prompt_key to one of {', '.join(prompts)}.")
    cell = value_at(row, prompts[0])
    likely = next(filter(None, (_named(usual, names) for names in RESPONSE_NAMES)), [])
    if not responses and not (_ends_with_reply(cell) and plain_name(prompts[0]) != "prompt"):
        responses = likely
    if len(responses) > 1:
        raise ConfigError(f"{where}: set data.answer_key to one of {', '.join(responses)}.")
    if not responses and not _is_chat(cell):
        raise ConfigError(
            f"{where}: found no response among the columns {', '.join(row)}. Set data.answer_key "
            "to the column with the whole text that the model is to write."
        )
    doubts = [
        f"{where}: the model learns to write {responses[0]}, which data.answer_key names, and not "
        f"{other}."
        for other in likely[:1]
        if source.answer_key and other not in responses
    ]
    return Columns(prompts[0], next(iter(responses), None), prompt_input), doubts


def check_equal_answers(row: Row, where: str, columns: Columns) -> None:
    """Raise `ConfigError` if two columns that could each be the answer differ in this row."""
    for other in columns.equal_answers:
        if answer_text(value_at(row, other)) != answer_text(value_at(row, columns.answer)):
            raise ConfigError(
                f"{where}: {columns.answer} and {other} differ. Set data.answer_key to one of them."
            )


def find_column(row: Row, name: str) -> list[str]:
    """Return the row's spellings of a column's name.

    Case, spaces and hyphens count only to break a tie.
    """
    outer, _, inner = name.partition(".")
    if name in row:
        return [name]
    found = [key for key in row if plain_name(key) == plain_name(name)]
    for key in row:
        if inner and plain_name(key) == plain_name(outer) and isinstance(row[key], dict):
            found += [f"{key}.{rest}" for rest in find_column(row[key], inner)]
    return found


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def answer_text(answer: Any) -> str:
    """Return an answer in a form in which 7, "7" and ["7"] are equal."""
    is_one = isinstance(answer, list) and len(answer) == 1
    return str(answer[0] if is_one else answer).strip().removesuffix(".0")


def _chosen(row: Row, where: str, setting: str, key: str | None) -> list[str]:
    found = find_column(row, key) if key else []
    if key is not None and not found:
        raise ConfigError(
            f"data.{setting}: {where} has no {key}. Its columns are {', '.join(row)}."
        )
    return found


def _named(row: Row, names: Collection[str]) -> list[str]:
    return [key for name in names for key in find_column(row, name)]


def _usual_prompts(row: Row, use: ColumnUse) -> tuple[list[str], str | None]:
    """Return the candidates for the prompt, and the column that continues an instruction."""
    if "prompt" in row and find_column(row, VERL_ANSWER):
        return ["prompt"], None  # verl's files often keep the columns that they were made from
    found = _named(row, PROMPT_NAMES)
    if use.has_environment and not found:
        return [], None
    found = found or _named(row, CHAT_NAMES)
    is_text = not any(_messages_in(row[key]) for key in found)
    instruction = [key for key in find_column(row, "instruction") if key not in use.read]
    if instruction and is_text and found == find_column(row, "input"):
        return instruction, next(iter(found), "input")
    # A chat that ends with a reply was made for supervised training.
    answered = [
        key for key in found if (x := _messages_in(row[key])) and x[-1]["role"] == "assistant"
    ]
    return [key for key in found if key not in answered] or found, None


def _usual_answers(row: Row, use: ColumnUse) -> list[str]:
    if verls := find_column(row, VERL_ANSWER):
        return verls
    for names in (ANSWER_NAMES, FINAL_ANSWER_NAMES, WORKED_ANSWER_NAMES, VAGUE_ANSWER_NAMES):
        found = _named(row, names)
        # A reward that can do without an answer is not held up by a question about rare names.
        is_optional = "answer" not in use.needed and names not in (
            ANSWER_NAMES,
            WORKED_ANSWER_NAMES,
        )
        if found and not (is_optional and len(found) > 1):
            return found
    return []


def _is_chat(value: Any) -> bool:
    """A chat with a flaw counts too, so that the error can name the flaw."""
    is_stored = isinstance(value, str) and (
        STORED_CHAT.match(value) or STORED_SHAREGPT.match(value)
    )
    return bool(is_stored) or isinstance(value, list | dict)


def _ends_with_reply(value: Any) -> bool:
    with contextlib.suppress(ValueError):
        chat = prompt_of({"chat": value}, Columns("chat", None))
        return isinstance(chat, list) and chat[-1]["role"] == "assistant"
    return _is_chat(value)


def _messages_in(value: Any) -> Chat:
    """Return a cell's messages, or none if it holds no chat."""
    with contextlib.suppress(ValueError):
        prompt = as_prompt(value)
        return prompt if isinstance(prompt, list) else []
    return []
