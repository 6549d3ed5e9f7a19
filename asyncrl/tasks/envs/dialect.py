"""A dialect translates between chat messages in OpenAI's form and a model's own token ids."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from asyncrl.errors import ConfigError
from asyncrl.tasks.data.chats import Chat
from asyncrl.tasks.data.render import MARK, Renderer, with_tool_guide
from asyncrl.tasks.envs.call_formats import Reply, ToolCall, Tools
from asyncrl.tasks.envs.conventions import Conventions, conventions_of, from_call_end
from asyncrl.tasks.envs.template_messages import (
    SYSTEM_ROLES,
    convert_messages,
    convert_tools,
    with_system_message,
)

__all__ = ["Dialect", "Reply", "ToolCall", "agent_warnings", "check_call_format"]

# Llama 3 and gpt-oss have several tokens that end a turn, and a turn needs only one of them.
TURN_ENDS = ({"<|eot_id|>", "<|eom_id|>"}, {"<|end|>", "<|call|>", "<|return|>"})
OTHER_TEMPLATE = "Set data.chat_template to a template in a format that docs/tool-calls.md lists."


class Dialect:
    """A dialect reads the model's turns, and writes all else as its chat template does."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer

    @functools.cached_property
    def _conventions(self) -> Conventions:
        return conventions_of(self.renderer)

    def read(self, tokens: list[int], tools: Tools, stop: Sequence[str] = ()) -> Reply:
        """Take a turn apart, up to the first stop string. Without tools, it has no calls."""
        conventions, decode = self._conventions, self.renderer.tokenizer.decode
        whole = decode(tokens)
        # The stop string itself stays for now, because it may be the tag that closes a call.
        ends = [whole.index(text) + len(text) for text in stop if text and text in whole]
        text = conventions.open_thought + whole[: min(ends, default=None)]
        reply = conventions.read(text, [] if conventions.problem else tools)
        if reply == Reply(text):
            content = self._before_stop(decode(tokens, skip_special_tokens=True), stop)
        else:
            content = self._before_stop(reply.content, stop).strip()
        return Reply(content, self._before_stop(reply.reasoning, stop).strip(), reply.calls)

    def ids_of(self, chat: Chat, tools: Tools) -> list[int]:
        """Return the prompt for a whole chat, in which these tools are offered.

        Raise ValueError if the template refuses the chat, or its calls could not be read.
        """
        conventions, renderer = self._conventions, self.renderer
        if conventions.problem and (tools or not renderer.template):
            raise ValueError(f"The chat cannot be rendered, because {conventions.problem}.")
        clean = renderer.without_special_tokens
        opening = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat))
        said = [clean(message["content"]) for message in opening]
        system = "\n\n".join(said) if opening else renderer.system_prompt
        with _as_refusal():
            tools = convert_tools(tools, conventions, clean)
            if tools and not conventions.lists_tools:
                system, tools = with_tool_guide(system, tools), []
            wraps_results = bool(conventions.problem) or not conventions.lists_tools
            rest = convert_messages(chat[len(opening) :], conventions, clean, {}, wraps_results)
            text = renderer.apply(with_system_message(system, rest, conventions), tools)
            return renderer.encode_prompts([text])[0]

    def ids_after(self, reply: Reply, last_token: int, chat: Chat, tools: Tools) -> list[int]:
        """Return the ids that close the reply's turn, say these messages, and open the next.

        The turns so far are not rendered again: a template may change them, and they would not
        tokenise as they were sampled. Raise ValueError if the template refuses the messages.
        """
        conventions, renderer = self._conventions, self.renderer
        clean = renderer.without_special_tokens
        if not renderer.template:
            return renderer.encode("".join(clean(message["content"]) for message in chat))
        # An agent may have given the calls other ids, and then their order must do.
        answered = [message["tool_call_id"] for message in chat if "tool_call_id" in message]
        named = [call for call in reply.calls if call.name]
        names = {x: call.name or "" for x, call in zip(answered, named, strict=False)}
        names |= {call.id: call.name or "" for call in reply.calls}
        wraps_results = bool(tools) and not conventions.lists_tools
        with _as_refusal():
            chat = convert_messages(chat, conventions, clean, names, wraps_results)
            listed = convert_tools(tools, conventions, clean) if conventions.lists_tools else []
            ids = renderer.encode(self._text_after_turn(chat, listed))
        return self._without_second_end(ids, last_token)

    def _text_after_turn(self, chat: Chat, tools: Tools) -> str:
        """Render the messages after a made-up turn, and return the text from that turn's end."""
        conventions, asked = self._conventions, {"role": "user", "content": "?"}
        results = list(itertools.takewhile(lambda message: "tool_call_id" in message, chat))
        if not (results and conventions.needs_call_before_result):
            text = self.renderer.apply(
                [asked, {"role": "assistant", "content": MARK}, *chat], tools
            )
            return text.partition(MARK)[2]
        results = results[:1] if conventions.one_call_a_message else results
        calls = [
            conventions.call_entry(
                x["tool_call_id"], x["name"], {"_": MARK if x is results[-1] else ""}
            )
            for x in results
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        text = self.renderer.apply([asked, turn, *chat], tools)
        return from_call_end(self.renderer, text.partition(MARK)[2], conventions.read)

    def _without_second_end(self, ids: list[int], last_token: int) -> list[int]:
        """Leave out the token that ends the turn, if the model has ended the turn itself."""
        if ids[:1] == [last_token]:
            return ids[1:]
        decode = self.renderer.tokenizer.decode
        last = decode([last_token])
        ends = next((ends for ends in TURN_ENDS if last in ends), {last})
        place = next((n for n, token in enumerate(ids) if decode([token]).strip()), None)
        if place is None or not self.renderer.special_tokens.fullmatch(last):
            return ids
        return ids[place + 1 :] if decode([ids[place]]) in ends else ids

    def _before_stop(self, text: str, stop: Sequence[str]) -> str:
        text = self.renderer.without_special_tokens(text)
        return text[: min((text.index(x) for x in stop if x and x in text), default=None)]


def check_call_format(renderer: Renderer, stop_tokens: Collection[int]) -> None:
    """Raise `ConfigError` unless the calls that the template teaches can be read and answered."""
    if problem := _problem_with_calls(renderer, stop_tokens):
        raise ConfigError(f"The tools in env cannot be called, because {problem}")


def agent_warnings(renderer: Renderer, stop_tokens: Collection[int]) -> list[str]:
    """Warn if an agent could not use tools, and raise `ConfigError` if it could not even chat."""
    if not renderer.template:
        raise ConfigError("env.agent needs a chat template. Set data.chat_template.")
    problem = _problem_with_calls(renderer, stop_tokens)
    return [f"env.agent cannot use tools, because {problem}"] if problem else []


def _problem_with_calls(renderer: Renderer, stop_tokens: Collection[int]) -> str | None:
    conventions = conventions_of(renderer)
    if conventions.problem:
        return f"{conventions.problem.removesuffix('.')}. {OTHER_TEMPLATE}"
    if (end := conventions.call_end) is None:
        return None
    token, usual_end = renderer.tokenizer.convert_tokens_to_ids(end), ""
    with contextlib.suppress(Exception):
        usual_end = renderer.after_reply()
    # If every turn ends with this token, the model may stop in another way, and preflight warns.
    if token in stop_tokens or end in usual_end:
        return None
    wanted = ",".join(map(str, [*stop_tokens, token]))
    return (
        f"the chat template ends a call with {end}, which is no stop token. Set "
        f"model.overrides.eos_token_id=[{wanted}]."
    )


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"The chat template cannot render these messages: {error}") from None
