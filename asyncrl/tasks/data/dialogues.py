"""This module reads a row of supervised data as a dialogue, which says what is to be learnt."""

from typing import Any

from msgspec import Struct

from asyncrl.tasks.data.chats import STORED_CHAT, Chat, as_chat, as_prompt, parse_stored
from asyncrl.tasks.data.columns import Columns, prompt_of, value_at
from asyncrl.tasks.data.prompt_parts import parts_of, without_nulls
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row


class ChatDialogue(Struct, tag=True):
    """This dialogue goes through the chat template."""

    messages: Chat
    tools: list[Any]
    turns: list[int]  # These are the places of the messages that have a loss.


class TextDialogue(Struct, tag=True):
    """This dialogue's prompt goes to the model as it is, and its response has the loss."""

    prompt: str
    response: str


Dialogue = ChatDialogue | TextDialogue


def dialogue_of(row: Row, columns: Columns, renderer: Renderer) -> Dialogue | None:
    """Return the row's dialogue, or None if it has no assistant turn. Raise ValueError if bad."""
    prompt, response = _cell(row, columns.prompt, columns), _response_in(row, columns)
    if isinstance(prompt, str) and renderer.goes_as_it_is(prompt, row):
        if isinstance(response, list):
            raise ValueError(f"{columns.answer} is a chat, and its prompt is plain text")
        return TextDialogue(renderer.text(prompt, row), response) if response else None
    if not renderer.template:
        raise ValueError(f"{columns.prompt} is a chat, and there is no chat template")
    asked, answered = as_chat(prompt), as_chat(response or [], "assistant")
    if answered and asked[-1]["role"] == "assistant":
        raise ValueError(
            f"{columns.prompt} ends with the assistant's turn, and {columns.answer} is another. "
            f"To train on the chat alone, set data.ignore_columns=[{columns.answer}], and leave "
            "data.answer_key unset"
        )
    chat, first = asked + answered, len(asked) if columns.answer else 0
    turns = [place for place in range(first, len(chat)) if _has_loss(chat[place])]
    if not turns:
        return None
    if turns[0] == 0:
        raise ValueError("its chat begins with the assistant's turn, which has no prompt")
    # Nothing after the last turn with a loss can change the loss.
    chat, end_of_prompt = list(map(_for_template, chat[: turns[-1] + 1])), first or turns[-1]
    chat[:end_of_prompt] = renderer.rewritten(chat[:end_of_prompt], row)
    messages, tools = renderer.opened(chat, parts_of(row, columns))
    return ChatDialogue(messages, tools, [x + len(messages) - len(chat) for x in turns])


def _cell(row: Row, name: str | None, columns: Columns) -> str | Chat:
    value = value_at(row, name)
    try:
        if name == columns.prompt:
            return prompt_of(row, columns, keeps_keys=True)
        is_one = isinstance(value, dict) and isinstance(value.get("role"), str)
        return as_prompt([value] if is_one else value, keeps_keys=True)
    except ValueError as error:
        problem, is_about_images, _ = str(error).partition(". Images need")
        reason = ". Supervised training takes no images" if is_about_images else ""
        raise ValueError(f"{name} {problem}{reason}") from None


def _response_in(row: Row, columns: Columns) -> str | Chat | None:
    value = value_at(row, columns.answer)
    if value is None or value != value or value == []:
        return None
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str) and not STORED_CHAT.match(value):
        return value if value.strip() else None
    return _cell(row, columns.answer, columns)


def _has_loss(message: dict[str, Any]) -> bool:
    """A weight of 0 takes an assistant's turn out of the loss."""
    weight = message.get("weight", 1)
    if message["role"] == "assistant" and weight not in (0, 1):
        raise ValueError(f"a message has the weight {weight!r}, which must be 0 or 1")
    return message["role"] == "assistant" and weight == 1


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Chat templates take a call's arguments as a mapping, and OpenAI's layout has JSON text."""
    if not (calls := message.get("tool_calls")):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = parse_stored(calls, "tool_calls") if isinstance(calls, str) else calls
    return message | {"tool_calls": list(map(_as_call, without_nulls(calls)))}


def _as_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("tool_calls must be a list of calls, each with a function's name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_stored(arguments, f"a call of {function['name']} has text that")
    others = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return others | {"type": "function", "function": function | {"arguments": arguments}}
