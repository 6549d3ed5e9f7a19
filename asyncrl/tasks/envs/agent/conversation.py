"""An agent sends whole chats as text. This module finds the sampled ids that a chat extends."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from asyncrl.tasks.data.chats import Chat
from asyncrl.tasks.envs.agent.request import ApiError, CompletionRequest
from asyncrl.tasks.envs.dialect import Reply
from asyncrl.tasks.envs.episode import Episode, PromptTooLong, TooManyTurns, Turn
from asyncrl.trajectory import Ints

OVERRULED = (
    "env.agent's requests set {name}, which is overruled. Training needs samples from the model's "
    "own distribution, so the run's settings, such as rollout.temperature, decide how to sample."
)


@dataclass
class _Answered:
    """This record stands for a chat that ends with one of the model's replies."""

    earlier: "_Answered | None"
    ids: Ints  # These follow the ids of `earlier`, up to the reply's last token.
    reply: Reply
    was_cut_off: bool
    continuations: int = 0

    def all_ids(self) -> list[int]:
        links: list[_Answered] = [self]
        while links[-1].earlier is not None:
            links.append(links[-1].earlier)
        return [token for link in reversed(links) for token in link.ids]


class Conversation:
    """A conversation answers all requests of one episode."""

    def __init__(self, episode: Episode, say_once: Callable[[str], None]) -> None:
        self._episode, self._say_once = episode, say_once
        self._answered: dict[bytes, list[_Answered]] = {}  # by the fingerprint of the chat

    async def complete(self, request: CompletionRequest) -> tuple[int, list[Turn]]:
        """Return the number of the prompt's tokens, and a turn for each choice."""
        for name in request.overruled():
            self._say_once(OVERRULED.format(name=name[:40]))
        try:
            return await self._complete(request)
        except PromptTooLong as error:
            message = f"This model's maximum context length is exceeded. {error}"
            raise ApiError(message, "context_length_exceeded", param="messages") from None
        except TooManyTurns as error:
            raise ApiError(str(error), "episode_limit_reached") from None
        except ValueError as error:
            raise ApiError(str(error), "invalid_value", param="messages") from None

    async def _complete(self, request: CompletionRequest) -> tuple[int, list[Turn]]:
        chat, tools, dialect = request.chat(), request.tools or [], self._episode.dialect
        fingerprints = _fingerprints(_hash(b"", tools), chat)
        earlier, rest = self._latest_reply_in(chat, fingerprints)
        if earlier is None:
            before, added = [], dialect.ids_of(chat, tools)
        else:
            before, earlier.continuations = earlier.all_ids(), earlier.continuations + 1
            added = dialect.ids_after(earlier.reply, before[-1], rest, tools) if rest else []

        async def take_turn() -> Turn:
            turn = await self._episode.take_turn(
                before + added,
                request.stop_strings,
                request.max_completion_tokens or request.max_tokens,
                [] if request.tool_choice == "none" else tools,
                narrate=lambda *_: chat,
            )
            if turn.tokens:
                answered = _Answered(
                    earlier, Ints(added + turn.tokens), turn.reply, turn.finish != "stop"
                )
                (fingerprint,) = _fingerprints(fingerprints[-1], [turn.reply.message])
                self._answered.setdefault(fingerprint, []).append(answered)
            return turn

        turns = await asyncio.gather(*(take_turn() for _ in range(request.n or 1)))
        return len(before) + len(added), turns

    def _latest_reply_in(
        self, chat: Chat, fingerprints: list[bytes]
    ) -> tuple[_Answered | None, Chat]:
        """Find the longest start of a chat that ends with a known reply, and the rest."""
        for place in reversed(range(len(chat))):
            rest = chat[place + 1 :]
            found = [
                x for x in self._answered.get(fingerprints[place], []) if rest or x.was_cut_off
            ]
            if found:
                # Replies that read alike may differ in their ids or in their reasoning.
                called = {call["id"] for call in chat[place].get("tool_calls", [])}
                own = [x for x in found if called & {call.id for call in x.reply.calls}]
                return min(own or found, key=lambda x: x.continuations), rest
        return None, chat


def _fingerprints(start: bytes, chat: Chat) -> list[bytes]:
    """Hash a chat up to each of its messages, leaving out what clients change or drop.

    That is a reply's reasoning, the space around its content, and the JSON spelling of arguments.
    """
    fingerprints = [start]
    for message in chat:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        said = message["content"].strip() if message["role"] == "assistant" else message["content"]
        essence = [message["role"], said, [[x["name"], _parsed(x["arguments"])] for x in calls]]
        fingerprints.append(_hash(fingerprints[-1], essence))
    return fingerprints[1:]


def _parsed(arguments: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments)
    return arguments


def _hash(earlier: bytes, value: Any) -> bytes:
    return xxhash.xxh3_128_digest(earlier + json.dumps(value, sort_keys=True).encode())
