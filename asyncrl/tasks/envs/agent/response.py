"""This module writes the model's turns as OpenAI's chat completion, whole or as a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from asyncrl.tasks.envs.episode import Turn


def completion_of(model: str, prompt_tokens: int, turns: list[Turn]) -> dict[str, Any]:
    sampled = sum(len(turn.tokens) for turn in turns)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice_of(index, turn) for index, turn in enumerate(turns)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": prompt_tokens + sampled,
        },
    }


def as_events(completion: dict[str, Any], includes_usage: bool) -> str:
    """Turn a whole completion into the server-sent events of a stream."""
    shared = {key: completion[key] for key in ("id", "created", "model")}
    shared["object"] = "chat.completion.chunk"
    pieces = [piece for choice in completion["choices"] for piece in _pieces_of(choice)]
    chunks = [shared | {"choices": [piece]} for piece in pieces]
    if includes_usage:
        chunks.append(shared | {"choices": [], "usage": completion["usage"]})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def _choice_of(index: int, turn: Turn) -> dict[str, Any]:
    message, reason = turn.reply.message, "stop" if turn.finish == "stop" else "length"
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        reason = "tool_calls" if reason == "stop" else reason
    return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}


def _pieces_of(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    opening = dict(choice["message"])
    calls = [call | {"index": place} for place, call in enumerate(opening.pop("tool_calls", []))]
    for delta in [opening, *({"tool_calls": [call]} for call in calls)]:
        yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
