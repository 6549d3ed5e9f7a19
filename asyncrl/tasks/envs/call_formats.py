"""This module takes the text of a model's turn apart into content, reasoning and tool calls.

Transformers' parser reads the XML calls. It raises at a malformed call and keeps none of a call's
text, so this module finds the calls itself, and has each one parsed alone.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Tools = list[dict[str, Any]]  # in OpenAI's form

# A model that is stuck in a loop may open thousands of calls. The rest of its turn is content.
MOST_FALSE_STARTS = 32
THOUGHT_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates accept no other ids.
JSON_ADVICE = "a tool call must be a JSON object with a name and arguments."
XML_ADVICE = "a tool call must be <function=NAME> around <parameter=NAME> tags, all of them closed."
CLOSING_TAG = "</tool_call>"
JSON_START = r'\{\s*"(?:name|type)"\s*:'
CALL_START = re.compile(r"\s*(?:\{|<function=)")
MISTRAL_NAME = re.compile(r"\s*([^\s\[]+)\s*(?:\[CALL_ID\]([^\[]*))?\[ARGS\]")
MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>")
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
XML_CALL = re.compile(
    r"<function=[^>\n]+>"
    r"(?>\s*<parameter=[^>\n]+>(?:(?!\n<parameter=).)*?</parameter>)*\s*</function>",
    re.DOTALL,
)
XML_RESPONSE_TEMPLATE = {
    "start_anchor": "<tool_call>",
    "fields": {
        "call": {
            "open_pattern": r"<function=(?P<name>[^>\n]+)>",
            "content": "xml-inline",
            # Only one line break on each side is markup, so that code keeps its indentation.
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


@dataclass(frozen=True)
class ToolCall:
    name: str | None  # None if the call could not be read
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(5)[:9], compare=False)
    # If the call could not be read, this tells the model what was expected.
    advice: str = field(default=JSON_ADVICE, compare=False, repr=False)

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


# A format reads a turn's text, which still has its special tokens. Without tools it reads no calls.
CallFormat = Callable[[str, Tools], Reply]
# It returns the calls that an opening mark starts, which may be none, and the place of their end.
CallReader = Callable[[re.Match[str], Tools], tuple[list[ToolCall], int]]


def read_hermes(text: str, tools: Tools) -> Reply:
    return _scan(text, tools, "<tool_call>", _tagged_json)


def read_xml(text: str, tools: Tools) -> Reply:
    return _scan(text, tools, "<tool_call>", _tagged_xml)


def read_llama(text: str, tools: Tools) -> Reply:
    return _scan(text, tools, rf"<\|python_tag\|>|{JSON_START}", _bare_json)


def read_mistral(text: str, tools: Tools) -> Reply:
    return _scan(text, tools, r"\[TOOL_CALLS\]", _mistral_calls)


def read_harmony(text: str, tools: Tools) -> Reply:
    """A turn is several messages, each with a header. Only the last can be a call."""
    content, reasoning, calls = [], [], []
    messages = text.split("<|start|>")
    for number, message in enumerate(messages, start=1):
        header, has_body, body = message.partition("<|message|>")
        if not has_body:  # The turn was cut off in a header, or the model wrote no header.
            header, body = "", "" if number > 1 or "<|channel|>" in header else header
        recipient = RECIPIENT.search(header)
        body = MESSAGE_END.split(body, maxsplit=1)[0]
        if recipient and tools and number == len(messages):
            calls = [_call_of({"name": recipient[1], "arguments": _json_at(body, 0)[0]})]
            content += [] if calls[0].name else [body]
        elif "<|channel|>analysis" in header:
            reasoning.append(body)
        elif body:
            content.append(body)
    return Reply("\n".join(content), "\n".join(reasoning), calls)


# Llama's format comes last, because it would also find the JSON in the others' calls.
FORMATS: tuple[CallFormat, ...] = (read_harmony, read_mistral, read_xml, read_hermes, read_llama)
TAGGED_FORMATS = (read_xml, read_hermes)


def _scan(text: str, tools: Tools, opening: str, read_calls: CallReader) -> Reply:
    """Go through the text once, so that a thought hides its calls, and a call its marks."""
    marks = [re.escape(mark) for pair in THOUGHT_MARKS.items() for mark in pair]
    pattern = re.compile("|".join([*marks, opening] if tools else marks))
    content, reasoning, place, false_starts = "", "", 0, 0
    calls: list[ToolCall] = []
    while false_starts < MOST_FALSE_STARTS and (mark := pattern.search(text, place)):
        content += text[place : mark.start()]
        if closing := THOUGHT_MARKS.get(mark[0]):
            thought, closed, _ = text[mark.end() :].partition(closing)
            if closed or not content.strip():
                reasoning, place = reasoning + thought, mark.end() + len(thought + closed)
            else:  # The model only speaks of the mark.
                content, place, false_starts = content + mark[0], mark.end(), false_starts + 1
        elif mark[0] in THOUGHT_MARKS.values():  # The thought began before the turn.
            content, reasoning, calls, place = "", text[: mark.start()], [], mark.end()
        else:
            found, place = read_calls(mark, tools)
            calls += found
            if not found or not all(call.name for call in found):
                content, false_starts = content + text[mark.start() : place], false_starts + 1
    return Reply(content + text[place:], reasoning, calls)


def _tagged_json(mark: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    found, end = _json_at(mark.string, mark.end())
    return _up_to_closing_tag(mark, _call_of(found), end)


def _tagged_xml(mark: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    written = XML_CALL.match(mark.string, _after_spaces(mark.string, mark.end()))
    call = _call_of(written and _parse_xml(written[0], tools))
    calls, end = _up_to_closing_tag(mark, call, (written or mark).end())
    return [replace(call, advice=XML_ADVICE) for call in calls], end


def _up_to_closing_tag(mark: re.Match[str], call: ToolCall, end: int) -> tuple[list[ToolCall], int]:
    if (closing := mark.string.find(CLOSING_TAG, end)) >= 0:
        return [call], closing + len(CLOSING_TAG)
    return [_call_of(None)] if CALL_START.match(mark.string, mark.end()) else [], mark.end()


def _bare_json(mark: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    """JSON that is no call may be an answer, unless it follows the tag or names a tool."""
    text, is_tagged = mark.string, not mark[0].startswith("{")
    start = _after_spaces(text, mark.end()) if is_tagged else mark.start()
    found, end = _json_at(text, start)
    if (call := _call_of(found)).name:
        return [call], end
    if is_tagged:
        return [call], start + text.startswith("{", start)  # or the brace would start another call
    names = tuple(json.dumps(tool["function"]["name"]) for tool in tools)
    return [call] if text.startswith(names, _after_spaces(text, mark.end())) else [], mark.end()


def _mistral_calls(mark: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
    if named := MISTRAL_NAME.match(mark.string, mark.end()):
        arguments, end = _json_at(mark.string, named.end())
        return [_call_of({"name": named[1], "arguments": arguments}, named[2])], end
    found, end = _json_at(mark.string, mark.end())
    calls: list[ToolCall] = []
    for entry in found if isinstance(found, list) and found else [found]:
        own_id = entry.get("id") if isinstance(entry, dict) else None
        calls.append(_call_of(entry, None if any(x.id == own_id for x in calls) else own_id))
    return calls, end


def _call_of(found: Any, own_id: Any = None) -> ToolCall:
    """Make a call of parsed JSON. A result must repeat the id that the model gave its call."""
    try:
        name, arguments = found["name"], found.get("arguments", found.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps([name, arguments], ensure_ascii=False).encode()  # refuses lone surrogates
    except (TypeError, KeyError, ValueError, RecursionError):
        return ToolCall(None, {})
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return ToolCall(None, {})
    if isinstance(own_id, str) and SHORT_ID.fullmatch(own_id):
        return ToolCall(name, arguments, own_id)
    return ToolCall(name, arguments)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that starts here and the place of its end, or None and the start."""
    try:
        return json.JSONDecoder().raw_decode(text, _after_spaces(text, start))
    except (ValueError, RecursionError):
        return None, start


def _after_spaces(text: str, start: int) -> int:
    return len(text) - len(text[start:].lstrip())


def _parse_xml(written: str, tools: Tools) -> Any:
    """XML has only strings, which transformers converts to the types in the tool's schema."""
    parse = _xml_parser()
    try:
        return parse(written, tools=[_with_definitions(tool) for tool in tools])["call"]["function"]
    except Exception:  # An agent may offer any JSON as a schema.
        return None


@functools.cache
def _xml_parser() -> Callable[..., Any]:
    from transformers.utils.chat_parsing import parse_response  # The tools' workers need none.

    return functools.partial(parse_response, response_template=XML_RESPONSE_TEMPLATE, prefix="")


def _with_definitions(tool: dict[str, Any]) -> dict[str, Any]:
    """Look up the parameters' `$ref`, as pydantic writes it, which transformers does not follow."""
    parameters = tool["function"].get("parameters") or {}

    def resolved(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            return parameters.get("$defs", {}).get(schema["$ref"].rpartition("/")[2])
        return schema | {key: [*map(resolved, schema.get(key, []))] for key in ("anyOf", "oneOf")}

    properties = {key: resolved(x) for key, x in (parameters.get("properties") or {}).items()}
    return {"name": tool["function"]["name"], "parameters": {"properties": properties}}
