"""This module learns what a chat template expects, by rendering made-up chats through it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from asyncrl.tasks.data.chats import Chat
from asyncrl.tasks.data.render import MARK, PROBE_TOOL, Renderer
from asyncrl.tasks.envs.call_formats import (
    CLOSING_TAG,
    FORMATS,
    TAGGED_FORMATS,
    THOUGHT_MARKS,
    CallFormat,
    Tools,
    read_hermes,
    read_llama,
)

NAME = PROBE_TOOL["function"]["name"]
ID, PLACE, RESULT = "call00001", "the probe's place", "probe_result"
ASKED = {"role": "user", "content": "probe_question"}
SYSTEM = {"role": "system", "content": RESULT}
ANSWERED = {"role": "assistant", "content": MARK}


@dataclass(frozen=True)
class Conventions:
    """Conventions say how one chat template writes calls, and in what form it takes messages."""

    read: CallFormat = read_hermes
    problem: str | None = None  # This says why tools cannot be used with the template.
    lists_tools: bool = False  # If it does not, a system message explains them.
    writes_calls: bool = False  # If it does not, earlier calls are written into the content.
    arguments_as_text: bool = False
    one_call_a_message: bool = False
    needs_short_ids: bool = False
    needs_whole_tools: bool = False  # Every tool must have a description and parameters.
    needs_call_before_result: bool = False
    call_end: str | None = None  # This special token ends a turn that has calls.
    takes_late_system_messages: bool = True
    takes_two_user_messages: bool = True  # in a row
    keeps_system_message: bool = True  # Mistral-Nemo's drops it unless a user speaks last.
    open_thought: str = ""  # The template starts the model's turn with this mark.

    def call_entry(self, call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return an entry of `tool_calls` as the template takes it."""
        given = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}


def conventions_of(renderer: Renderer) -> Conventions:
    """Probe the renderer's template. No template makes this raise."""
    if not renderer.template:
        return Conventions(problem="there is no chat template")
    opening = _render(renderer, [ASKED], []).rstrip()
    late = _render(renderer, [ASKED, ANSWERED, SYSTEM, ASKED], [])
    takes_system = RESULT in _render(renderer, [SYSTEM, ASKED], [])
    keeps_system = RESULT in _render(renderer, [SYSTEM, ASKED, ANSWERED], [], is_over=True)
    found = Conventions(
        lists_tools=renderer.lists_tools,
        takes_late_system_messages=RESULT in late.partition(MARK)[2],
        takes_two_user_messages=bool(_render(renderer, [ASKED, ASKED], [])),
        keeps_system_message=keeps_system or not takes_system,
        open_thought=next((mark for mark in THOUGHT_MARKS if opening.endswith(mark)), ""),
    )
    if found.lists_tools:
        found = _with_calls(renderer, found)
        return found if found.problem else _with_results(renderer, found)
    if not takes_system:
        return replace(found, problem="the chat template takes neither tools nor a system message")
    return found


def from_call_end(renderer: Renderer, text: str, read: CallFormat) -> str:
    """Cut text that starts within a call's arguments, so that it starts with the turn's end."""
    if read in TAGGED_FORMATS:
        return text.partition(CLOSING_TAG)[2]
    end = renderer.special_tokens.search(text)
    return text[end.start() :] if end else ""


def _with_calls(renderer: Renderer, found: Conventions) -> Conventions:
    """Choose the first format that reads back the call that the template writes."""
    written = ""
    for as_text in (False, True):
        trial = replace(found, writes_calls=True, arguments_as_text=as_text)
        turn = _turn_with(renderer, trial, [ID])
        written = written or (turn if NAME in turn else "")
        for read in FORMATS:
            if _calls_in(turn, read) == 1:
                two = _turn_with(renderer, trial, [ID, "call00002"])
                ending = from_call_end(renderer, turn.partition(PLACE)[2], read)
                end = renderer.special_tokens.search(ending)
                return replace(
                    trial,
                    read=read,
                    one_call_a_message=_calls_in(two, read) != 2,
                    needs_short_ids=not _turn_with(renderer, trial, ["call_with_a_long_id"]),
                    call_end=end[0] if end else None,
                )
    if written:
        problem = f"the chat template's tool calls cannot be read. It writes {written[-200:]!r}"
        return replace(found, problem=problem)
    # The template only tells the model how to call, so its words must show the format.
    source = renderer.tokenizer.get_chat_template(tools=[PROBE_TOOL])
    if any(mark in source for mark in ("<function=", "<arg_key>", "[ARGS]", "to=functions")):
        return replace(found, problem="the chat template cannot render a tool call")
    return replace(found, read=read_hermes if "<tool_call>" in source else read_llama)


def _with_results(renderer: Renderer, found: Conventions) -> Conventions:
    result = {"role": "tool", "tool_call_id": ID, "name": NAME, "content": RESULT}
    entry = found.call_entry(ID, NAME, {"place": MARK})
    call = {"role": "assistant", "content": "", "tool_calls": [entry]}
    try:
        text = renderer.apply(
            [ASKED, call if found.writes_calls else ANSWERED, result], [PROBE_TOOL]
        )
    except Exception as error:
        return replace(found, problem=f"the chat template cannot render a tool's result: {error}")
    after_call = text.partition(MARK)[2]
    if RESULT not in after_call:
        return replace(found, problem="the chat template leaves a tool's result out")
    alone = _render(renderer, [ASKED, ANSWERED, result], [PROBE_TOOL]).partition(MARK)[2]
    names_result = NAME in from_call_end(renderer, after_call, found.read)
    needs_call = RESULT not in alone or (names_result and NAME not in alone)
    if needs_call and found.call_end is None:
        return replace(found, problem="the chat template ends a tool call with no special token")
    bare_tool = {"type": "function", "function": {"name": NAME}}
    return replace(
        found,
        needs_call_before_result=needs_call,
        needs_whole_tools=not _render(renderer, [ASKED], [bare_tool]),
    )


def _turn_with(renderer: Renderer, found: Conventions, ids: list[str]) -> str:
    """Return what follows the user's message if the model makes a call with each of these ids."""
    calls = [found.call_entry(call_id, NAME, {"place": PLACE}) for call_id in ids]
    chat: Chat = [ASKED, {"role": "assistant", "content": "", "tool_calls": calls}]
    return _render(renderer, chat, [PROBE_TOOL], is_over=True).partition(ASKED["content"])[2]


def _calls_in(turn: str, read: CallFormat) -> int:
    calls = read(turn, [PROBE_TOOL]).calls
    return sum((call.name, call.arguments) == (NAME, {"place": PLACE}) for call in calls)


def _render(renderer: Renderer, chat: Chat, tools: Tools, is_over: bool = False) -> str:
    """Return no text for a chat that the template refuses."""
    try:
        return renderer.apply(chat, tools, is_over)
    except Exception:
        return ""
