"""This module turns a cell into a prompt, which is text or a chat in one of the common layouts."""

import ast
import contextlib
import json
import re
from typing import Any

Chat = list[dict[str, Any]]

STORED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
STORED_SHAREGPT = re.compile(r"""\s*\[\s*\{\s*["']from["']\s*:\s*["'](human|user|system)["']""")
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
NOT_A_PROMPT = "must be text, or a list of messages with role and content"


def as_prompt(value: Any) -> str | Chat:
    """Return a cell's value as text or as a chat.

    Raises ValueError with what is wrong, worded as the end of a sentence about the column.
    """
    if isinstance(value, str) and STORED_CHAT.match(value):
        value = parse_stored(value, "a chat")
    if isinstance(value, str) and value.strip():
        return value
    if value is None or isinstance(value, str) or value == []:
        raise ValueError("is missing or empty")
    if isinstance(value, dict) and value and all(isinstance(x, list) for x in value.values()):
        # `datasets` saves a sequence of messages as one list for each of their keys.
        value = [dict(zip(value, each, strict=False)) for each in zip(*value.values(), strict=True)]
    if not isinstance(value, list) or not value:
        raise ValueError(NOT_A_PROMPT)
    return [_as_message(message) for message in value]


def contents_of(prompt: str | Chat) -> list[str]:
    """Return the text of each of a chat's messages, or a text prompt as the only one."""
    return [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]


def parse_stored(text: str, what: str) -> Any:
    """Parse a list that a cell holds as text. pandas writes Python's syntax into a CSV."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(f"starts like {what}, but is not valid JSON")


def _as_message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict) and "role" not in message and isinstance(message.get("from"), str):
        if message["from"] == "function_call":
            raise ValueError("has a function_call turn. Write it as the assistant's tool_calls")
        role = ROLES.get(message["from"], message["from"])
        message = {"role": role, "content": message.get("value")}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(NOT_A_PROMPT)
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        return message
    if isinstance(content, list):
        kinds = {str(part.get("type")) if isinstance(part, dict) else "list" for part in content}
        if kinds - {"text"}:
            raise ValueError(f"has content that is not text: {', '.join(sorted(kinds - {'text'}))}")
        content = "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise ValueError("has a message without content")
    if media := [key for key in ("images", "image", "videos", "audios") if message.get(key)]:
        raise ValueError(f"has a message with {media[0]}, and the model takes only text")
    # Parquet gives every message the keys of all others, as nulls.
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": content or ""}
