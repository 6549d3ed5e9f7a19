"""Which columns hold the prompt and the answer."""

from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import DataSettings
from asyncrl.data.files import Row
from asyncrl.errors import ConfigError

PROMPT_NAMES = ("prompt", "question", "problem", "messages", "input")
ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "label")
WORKED_ANSWER_NAMES = ("solution",)  # often stands beside a short answer, so it comes second


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None


def value_at(row: Row, key: str) -> Any:
    """A column's value, or None. A dot enters a struct, unless the column's own name has it."""
    if key in row:
        return row[key]
    outer, _, inner = key.partition(".")
    return value_at(row[outer], inner) if isinstance(row.get(outer), dict) else None


def find_columns(row: Row, where: str, settings: DataSettings, needs_answer: bool) -> Columns:
    prompt = _find(row, where, "prompt_key", settings.prompt_key, PROMPT_NAMES)
    answer = _find(row, where, "answer_key", settings.answer_key, ANSWER_NAMES)
    answer = answer or _find(row, where, "answer_key", None, WORKED_ANSWER_NAMES)
    if prompt is None or (answer is None and needs_answer):
        missing = "prompt" if prompt is None else "answer"
        raise ConfigError(
            f"{where}: found no {missing} among the columns {', '.join(row)}. "
            f"Set data.{missing}_key."
        )
    return Columns(prompt, answer)


def _find(
    row: Row, where: str, setting: str, chosen: str | None, usual: tuple[str, ...]
) -> str | None:
    if chosen is not None:
        if value_at(row, chosen) is None:
            raise ConfigError(
                f"data.{setting}: {where} has no value for {chosen}. "
                f"Its columns are {', '.join(row)}."
            )
        return chosen
    found = [name for name in usual if value_at(row, name) is not None]
    if len(found) > 1:
        raise ConfigError(f"{where}: set data.{setting} to one of {', '.join(found)}.")
    return found[0] if found else None
