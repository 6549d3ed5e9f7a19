"""This module finds the columns of a row's prompt and answer, and checks the prompt's form."""

import ast
import contextlib
import json
import re
from typing import Any

from msgspec import Struct

from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.rows import Row

PROMPT_NAMES = ("prompt", "question", "problem", "messages", "input", "query")
ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "label")
WORKED_ANSWER_NAMES = ("solution", "output")  # often beside a short answer, so they come second
STORED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

Chat = list[dict[str, Any]]


class Columns(Struct, frozen=True):
    """These name the columns that hold a source's prompts and answers, where it has such."""

    prompt: str | None
    answer: str | None


def value_at(row: Row, key: str | None) -> Any:
    """Return a column's value, or None.

    A dot in `key` enters a struct, unless the column's own name has the dot.
    """
    if key is None or key in row:
        return row.get(key)  # type: ignore[arg-type]
    outer, _, inner = key.partition(".")
    return value_at(row[outer], inner) if isinstance(row.get(outer), dict) else None


def names_a_prompt(cells: list[str], source: DataSource) -> bool:
    """Return whether one of these cells names the prompt's column, as a table's header does."""
    wanted = [source.prompt_key] if source.prompt_key else PROMPT_NAMES
    return bool(set(map(_plain, cells)) & set(map(_plain, wanted)))


def find_columns(row: Row, where: str, source: DataSource, needed: set[str]) -> Columns:
    """Find the prompt's and the answer's columns, by the source's keys or by their usual names.

    `needed` says which must exist: it holds "prompt", "answer", both or neither.
    """
    prompt = _find(row, where, "prompt_key", source.prompt_key, PROMPT_NAMES)
    answer = _find(row, where, "answer_key", source.answer_key, ANSWER_NAMES)
    answer = answer or _find(row, where, "answer_key", None, WORKED_ANSWER_NAMES)
    for what, column in (("prompt", prompt), ("answer", answer)):
        if column is None and what in needed:
            raise ConfigError(
                f"{where}: found no {what} among the columns {', '.join(row)}. Set data.{what}_key."
            )
    return Columns(prompt, answer)


def find_column(row: Row, name: str) -> list[str]:
    """Return the row's spellings of a column's name.

    Case, spaces and hyphens count only to break a tie.
    """
    outer, _, inner = name.partition(".")
    if name in row:
        return [name]
    found = [key for key in row if _plain(key) == _plain(name)]
    for key in row:
        if inner and _plain(key) == _plain(outer) and isinstance(row[key], dict):
            found += [f"{key}.{rest}" for rest in find_column(row[key], inner)]
    return found


def as_prompt(value: Any) -> str | Chat:
    """Return a cell's value as text or as a chat.

    Raises ValueError with what is wrong, worded as the end of a sentence about the column.
    """
    if isinstance(value, str) and STORED_CHAT.match(value):
        value = _parse_chat(value)
    if isinstance(value, str) and value.strip():
        return value
    if value is None or isinstance(value, str) or value == []:
        raise ValueError("is missing or empty")
    if not isinstance(value, list):
        raise ValueError("must be text, or a list of messages with role and content")
    return [_as_message(message) for message in value]


def _find(
    row: Row, where: str, setting: str, chosen: str | None, usual: tuple[str, ...]
) -> str | None:
    found = [key for name in ([chosen] if chosen else usual) for key in find_column(row, name)]
    if chosen is not None and not found:
        raise ConfigError(
            f"data.{setting}: {where} has no {chosen}. Its columns are {', '.join(row)}."
        )
    if len(found) > 1:
        raise ConfigError(f"{where}: set data.{setting} to one of {', '.join(found)}.")
    return found[0] if found else None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _parse_chat(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's syntax into a CSV
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError("starts like a chat, but is not valid JSON")


def _as_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("must be text, or a list of messages with role and content")
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        return message
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError("has content that is not text")
        content = "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise ValueError("has a message without content")
    # Parquet gives every message the keys of all others, as nulls.
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": content or ""}
