"""This module converts messages and tools in OpenAI's form to what a chat template takes."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from asyncrl.tasks.data.chats import Chat
from asyncrl.tasks.envs.call_formats import SHORT_ID, Tools, read_harmony, read_llama
from asyncrl.tasks.envs.conventions import Conventions

SYSTEM_ROLES = ("system", "developer")
UNKNOWN_TOOL = "unknown"  # This name stands for a call that could not be read.

Clean = Callable[[str], str]  # It removes special tokens from text.


def convert_messages(
    chat: Chat, conventions: Conventions, clean: Clean, names: dict[str, str], wraps_results: bool
) -> Chat:
    """Convert messages that follow the chat's opening system messages.

    `names` has the names of the calls before these messages, by their ids. With `wraps_results`,
    the user says each result that has an id.
    """
    names = dict(names)
    converted: Chat = []
    for given in chat:
        message = {key: x for key, x in given.items() if x is not None and key != "tool_calls"}
        message = cleaned(message, clean)
        if message["role"] in SYSTEM_ROLES:
            message["role"] = "system" if conventions.takes_late_system_messages else "user"
        elif "tool_call_id" in message and wraps_results:
            text = clean(f"<tool_response>\n{message['content']}\n</tool_response>")
            message = {"role": "user", "content": text}
        elif "tool_call_id" in message:
            name = clean(names.get(given["tool_call_id"]) or UNKNOWN_TOOL)
            message["name"] = message.get("name") or name
            message["tool_call_id"] = _id_for(message["tool_call_id"], conventions)
        elif message["role"] == "assistant":
            calls = given.get("tool_calls") or []
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            message = _with_calls(message, calls, conventions, clean)
        is_second = converted and converted[-1]["role"] == message["role"] == "user"
        if is_second and not conventions.takes_two_user_messages:
            message["content"] = converted.pop()["content"] + "\n" + message["content"]
        converted.append(message)
    return _with_single_calls(converted) if conventions.one_call_a_message else converted


def with_system_message(system: str | None, chat: Chat, conventions: Conventions) -> Chat:
    """Open a chat with the system message, or give it to a user's if the template would drop it."""
    if system is None:
        return chat
    asked = [number for number, message in enumerate(chat) if message["role"] == "user"]
    if conventions.keeps_system_message or not asked or chat[-1]["role"] == "user":
        return [{"role": "system", "content": system}, *chat]
    last = chat[asked[-1]] | {"content": f"{system}\n\n{chat[asked[-1]]['content']}"}
    return [*chat[: asked[-1]], last, *chat[asked[-1] + 1 :]]


def convert_tools(tools: Tools, conventions: Conventions, clean: Clean) -> Tools:
    if conventions.needs_whole_tools:
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        for_template = []
        for tool in tools:
            missing = {key: x for key, x in empty.items() if tool["function"].get(key) is None}
            for_template.append(tool | {"function": tool["function"] | missing})
        tools = for_template
    return cleaned(tools, clean)


def cleaned(value: Any, clean: Clean) -> Any:
    """Clean every string within a JSON value."""
    if isinstance(value, dict):
        return {cleaned(key, clean): cleaned(x, clean) for key, x in value.items()}
    if isinstance(value, list):
        return [cleaned(x, clean) for x in value]
    return clean(value) if isinstance(value, str) else value


def _with_calls(
    message: dict[str, Any], calls: list[Any], conventions: Conventions, clean: Clean
) -> dict[str, Any]:
    entries, lines = [], [message["content"]] if message["content"] else []
    for call in calls:
        name, arguments = clean(call["function"]["name"]), cleaned(_arguments_of(call), clean)
        call_id = _id_for(clean(call.get("id") or ""), conventions)
        entries.append(conventions.call_entry(call_id, name, arguments))
        text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        lines.append(text if conventions.read is read_llama else f"<tool_call>{text}</tool_call>")
    if not conventions.writes_calls:
        return message | {"content": "\n".join(lines)}
    # gpt-oss's template has its own key for reasoning, and refuses it beside content and a call.
    is_crowded = entries and message["content"]
    if conventions.read is read_harmony and message.get("reasoning_content") and not is_crowded:
        message = message | {"thinking": message["reasoning_content"]}
    return message | {"tool_calls": entries} if entries else message


def _arguments_of(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        name = call["function"]["name"]
        raise ValueError(f"the arguments of a call of {name!r} are not a JSON object")
    return arguments


def _id_for(call_id: str, conventions: Conventions) -> str:
    if not conventions.needs_short_ids or SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_single_calls(chat: Chat) -> Chat:
    """Give each call a message of its own, which its result follows."""
    single: Chat = []
    waiting = chat[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", [])) < 2:
            single.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for call in calls:
            single.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if own := [x for x in results if x.get("tool_call_id") == call["id"]]:
                single.append(own[0])
                results.remove(own[0])
        single += results
    return single
