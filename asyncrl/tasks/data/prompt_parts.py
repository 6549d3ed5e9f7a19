"""A row may hold parts of its prompt in further columns: a system message, tools, or images."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from asyncrl.tasks.data.chats import parse_stored
from asyncrl.tasks.data.columns import FIRST_RULES, Columns, plain_name
from asyncrl.tasks.data.rows import Row

KINDS = {
    **dict.fromkeys(["system", "systemprompt", "systemmessage"], "system"),
    "tools": "tools",
    **dict.fromkeys(["image", "images", "imageurl", "imagepath", "imagepaths"], "image"),
    **dict.fromkeys(["video", "videos", "audio", "audios", "multimodaldata"], "media"),
    # These often belong to the prompt, but only the user knows in what words.
    **dict.fromkeys(["choices", "options", "context", "passage", "instruction", "history"], "text"),
}


@dataclass(frozen=True)
class PromptParts:
    """These are what a row adds to its prompt."""

    system: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)  # as chat templates take them


NO_PARTS = PromptParts()


def part_columns(row: Row, columns: Columns) -> dict[str, str]:
    """Return the kind of each column that holds a part of this row's prompt, by its name."""
    main = (columns.prompt, columns.answer, *columns.left_alone)
    return {
        name: kind
        for name, kind in _kinds_among(tuple(row))
        if name not in main and _has_content(row[name], kind)
    }


def image_columns(row: Row, columns: Columns) -> list[str]:
    """List the row's columns whose names say that they are for images, empty ones included."""
    main = (columns.prompt, columns.answer, *columns.left_alone)
    return [name for name, kind in _kinds_among(tuple(row)) if kind == "image" and name not in main]


def parts_of(row: Row, columns: Columns) -> PromptParts:
    """Return a row's system message and tools. Tools that cannot be read are left out."""
    if columns.rules == FIRST_RULES or not (found := part_columns(row, columns)):
        return NO_PARTS
    by_kind = {kind: row[name] for name, kind in found.items()}
    return PromptParts(by_kind.get("system"), as_tools(by_kind.get("tools")) or [])


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return a cell's tools in OpenAI's form, or None unless it holds their JSON schemas."""
    try:
        value = parse_stored(value, "JSON") if isinstance(value, str) else value
        listed = value if isinstance(value, list) else [value]
        listed = [parse_stored(x, "JSON") if isinstance(x, str) else x for x in listed]
    except ValueError:
        return None
    tools = []
    for tool in map(without_nulls, listed):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        bare = {key: part for key, part in function.items() if (key, part) != ("type", "function")}
        tools.append(tool if "function" in tool else {"type": "function", "function": bare})
    return tools


def describes(text: str, tools: list[dict[str, Any]]) -> bool:
    """Return whether a text lists all of these tools, by a quoted name or by their description."""
    functions = [tool["function"] for tool in tools]
    signs = [(f'"{x["name"]}"', f"'{x['name']}'", x.get("description")) for x in functions]
    return all(any(sign and str(sign) in text for sign in each) for each in signs)


def texts_in(value: Any) -> list[str]:
    """Return every value inside a cell's lists and structs, as text."""
    if not isinstance(value, dict | list):
        return [] if value is None else [str(value).strip()]
    parts = value.values() if isinstance(value, dict) else value
    return [text for part in parts for text in texts_in(part)]


@functools.lru_cache(maxsize=64)
def _kinds_among(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(name, KINDS[plain_name(name)]) for name in names if plain_name(name) in KINDS]


def _has_content(value: Any, kind: str) -> bool:
    if kind == "system":  # a single word is a label, such as the name of an operating system
        return isinstance(value, str) and not re.fullmatch(r"[\w.-]*", value.strip(), re.ASCII)
    is_empty_text = isinstance(value, str) and value.strip() in ("", "[]", "null", "None")
    return bool(without_nulls(value)) and not is_empty_text


def without_nulls(value: Any) -> Any:
    """Parquet gives every tool the keys and the parameters of all others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
