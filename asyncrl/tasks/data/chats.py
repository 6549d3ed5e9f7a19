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
IMAGE_MARK = "<image>"  # In a row with images, each of these shows where one goes.
IMAGE_PARTS = ("image", "image_url")
NOT_A_PROMPT = "must be text, or a list of messages with role and content"


def as_prompt(value: Any, keeps_keys: bool = False) -> str | Chat:
    """Return a cell's value as text or as a chat.

    ShareGPT's messages lose their further keys unless `keeps_keys`, as stored RL runs require.
    Raises ValueError with what is wrong, worded as the end of a sentence about the column.
    """
    if isinstance(value, str) and STORED_CHAT.match(value):
        value = parse_stored(value, "a chat")
    if isinstance(value, str) and value.strip():
        return value
    if value is None or isinstance(value, str) or value == []:
        raise ValueError("is missing or empty")
    value = as_messages(value)
    if not isinstance(value, list) or not value:
        raise ValueError(NOT_A_PROMPT)
    return [_as_message(message, keeps_keys) for message in value]


def as_chat(said: str | Chat, role: str = "user") -> Chat:
    """Return text as a chat of one message, and a chat as it is."""
    return [{"role": role, "content": said}] if isinstance(said, str) else said


def as_messages(value: Any) -> Any:
    """`datasets` saves a sequence of mappings as one list for each of their keys. Undo that."""
    if isinstance(value, dict) and value and all(isinstance(x, list) for x in value.values()):
        return [dict(zip(value, each, strict=False)) for each in zip(*value.values(), strict=True)]
    return value


def with_image_parts(chat: Chat, images: int) -> Chat:
    """Turn a chat's marks into image parts. Without marks, the images open the first question."""
    marks = sum(text.count(IMAGE_MARK) for text in contents_of(chat))
    if marks not in (0, images):
        raise ValueError(f"it has {marks} {IMAGE_MARK} marks, and its row has {images} images")
    first = next((message for message in chat if message["role"] == "user"), chat[-1])
    opening = "" if marks else IMAGE_MARK * images
    return [x | {"content": _split(opening * (x is first) + x["content"])} for x in chat]


def with_text_parts(chat: Chat) -> Chat:
    """Give each message its text as a list of one part, which some chat templates need."""
    return [
        x | {"content": [{"type": "text", "text": x["content"]}]}
        if isinstance(x.get("content"), str)
        else x
        for x in chat
    ]


def contents_of(prompt: str | Chat) -> list[str]:
    """Return the text of each of a chat's messages, or a text prompt as the only one."""
    return [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]


def parse_stored(text: str, what: str) -> Any:
    """Parse a list that a cell holds as text. pandas writes Python's syntax into a CSV."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError(f"starts like {what}, but is not valid JSON")


def _split(text: str) -> str | list[dict[str, str]]:
    if IMAGE_MARK not in text:
        return text
    pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
    return [{"type": "image"} if x == IMAGE_MARK else {"type": "text", "text": x} for x in pieces]


def _as_message(message: Any, keeps_keys: bool) -> dict[str, Any]:
    if isinstance(message, dict) and "role" not in message and isinstance(message.get("from"), str):
        if message["from"] == "function_call":
            raise ValueError("has a function_call turn. Write it as the assistant's tool_calls")
        role = ROLES.get(message["from"], message["from"])
        further = {key: x for key, x in message.items() if key not in ("from", "value")}
        message = (further if keeps_keys else {}) | {"role": role, "content": message.get("value")}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(NOT_A_PROMPT)
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        return message
    if isinstance(content, list):
        kinds = {str(part.get("type")) if isinstance(part, dict) else "list" for part in content}
        if others := sorted(kinds - {"text"}):
            reason = "Images need a model with a vision tower, and must come from the data's rows"
            if not set(others) <= set(IMAGE_PARTS):
                reason = "asyncrl trains on text and images alone"
            raise ValueError(f"has content that is not text: {', '.join(others)}. {reason}")
        content = "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise ValueError("has a message without content")
    if media := [key for key in ("images", "image", "videos", "audios") if message.get(key)]:
        raise ValueError(f"has a message with {media[0]} beside its content")
    # Parquet gives every message the keys of all others, as nulls.
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": content or ""}
