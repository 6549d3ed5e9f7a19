"""A dialect translates between chat messages in OpenAI's form and a model's own token ids."""

import contextlib
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.tasks.data.chats import Chat
from asyncrl.tasks.data.render import PROBE_TOOL, Renderer

TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
BARE = re.compile(r'\{\s*"(name|type)"\s*:')
OTHER_FORMATS = re.compile(r"\[ARGS\]|to=functions")  # those of newer Mistral models and gpt-oss


@dataclass(frozen=True)
class ToolCall:
    name: str | None  # None if the call could not be read
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(5)[:9], compare=False)

    def answer(self, result: str) -> dict[str, Any]:
        """Return the message that gives this call its result."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": result}


@dataclass(frozen=True)
class Reply:
    """A reply is one of the model's turns, taken apart."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """This is the reply in OpenAI's form, without the calls that could not be read."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in [call for call in self.calls if call.name]:
            function = {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            }
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


class Dialect:
    """A dialect reads the model's turns, and writes all else as its chat template does."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer

    def read(self, tokens: list[int], tools: list[Any], stop: Sequence[str] = ()) -> Reply:
        """Take a turn apart, up to the first stop string. Without tools, it has no calls."""
        decode = self.renderer.tokenizer.decode
        content = decode(tokens, skip_special_tokens=True)
        for text in stop:
            content = content.partition(text)[0]
        calls = parse_calls(decode(tokens), uses_tags(self.renderer)) if tools else []
        return Reply(TAGGED.sub("", content) if calls else content, "", calls)

    def ids_of(self, chat: Chat, tools: list[Any]) -> list[int]:
        """Return the prompt for a whole chat, in which these tools are offered."""
        return self.renderer.encode_prompts([self.renderer._apply(chat, tools)])[0]

    def ids_after(self, reply: Reply, last_token: int, chat: Chat, tools: list[Any]) -> list[int]:
        """Return the ids that close the reply's turn, say these messages, and open the next."""
        if not self.renderer.knows_tools:
            chat = [
                {"role": "user", "content": f"<tool_response>\n{x['content']}\n</tool_response>"}
                if "tool_call_id" in x
                else x
                for x in chat
            ]
        return self.renderer.between_turns(chat, last_token, 2**20)


def uses_tags(renderer: Renderer) -> bool:
    """Return whether calls are JSON in <tool_call> tags (Qwen, Hermes, ours) or bare (Llama 3)."""
    if renderer.knows_tools and re.search("<function=|<arg_key>", renderer.template):
        raise ConfigError("env.tools: this chat template's tool calls are XML, not JSON.")
    return not renderer.knows_tools or "<tool_call>" in renderer.template


def check_call_format(renderer: Renderer) -> None:
    """Raise `ConfigError` unless the calls that the template teaches can be read and answered."""
    tagged = uses_tags(renderer)
    if not renderer.knows_tools:
        return
    advice = "Set data.chat_template to one with JSON calls, as Qwen2.5 and Llama 3 have."
    probe = ToolCall(PROBE_TOOL["function"]["name"], {"place": "the probe's place"})
    written = []
    for arguments in (probe.arguments, json.dumps(probe.arguments)):  # templates want either
        function = {"name": probe.name, "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        with contextlib.suppress(Exception):
            written.append(renderer.as_history([{"role": "user", "content": "?"}, reply]))
    written = [text for text in written if str(probe.name) in text]
    is_misread = written and not any(probe in parse_calls(text, tagged) for text in written)
    if is_misread or OTHER_FORMATS.search(renderer.template):
        raise ConfigError(f"env.tools: this chat template's tool calls cannot be read. {advice}")
    try:
        renderer.between_turns([{"role": "tool", "content": "1"}], last_token=-1, limit=8)
    except Exception as error:
        raise ConfigError(
            f"env.tools: this chat template cannot render a tool's result: {error} {advice}"
        ) from None


def parse_calls(text: str, tagged: bool) -> list[ToolCall]:
    """Return the tool calls in one turn's text. `tagged` is what `uses_tags` returned."""
    text = text.rpartition("</think>")[2]  # a call that was only thought of is none
    if tagged:
        return [_read_call(content.strip())[0] for content in TAGGED.findall(text)]
    calls, place = [], 0
    while start := BARE.search(text, place):
        call, length = _read_call(text[start.start() :])
        calls += [call] if call.name else []
        place = start.start() + max(1, length)
    return calls


def _read_call(text: str) -> tuple[ToolCall, int]:
    """Return the call that the text starts with, and its length in characters."""
    with contextlib.suppress(ValueError, KeyError, AttributeError, RecursionError):
        found, length = json.JSONDecoder().raw_decode(text)
        arguments = found.get("arguments", found.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(found["name"], str) and isinstance(arguments, dict):
            return ToolCall(found["name"], arguments), length
    return ToolCall(None, {}), 0
