"""An episode keeps its sequences, so that the trained ids are the sampled ones."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from asyncrl.config.env import EnvSettings
from asyncrl.tasks.data.chats import Chat
from asyncrl.tasks.data.prompt_parts import PromptParts
from asyncrl.tasks.envs.dialect import Dialect, Reply, ToolCall
from asyncrl.trajectory import Prompt, TurnEnd

# Every sub-agent that is under way may need an empty turn to learn that the episode is over. Code
# that gets more than this many in a row is taken to be in a loop that will never end.
MOST_EMPTY_TURNS = 16


@dataclass(frozen=True)
class Turn:
    """A turn is what the model said in answer to one call of `generate`."""

    tokens: list[int]
    text: str  # without special tokens
    finish: str  # "stop"; "length"; or with no tokens, "turns"
    reply: Reply = field(default_factory=Reply, repr=False, compare=False)


@dataclass(frozen=True)
class TurnRequest:
    """This record tells the sampler what to append to a sequence, and how far to sample then."""

    added: list[int]  # the prompt before a sequence's first turn, and else an observation
    max_tokens: int
    stop: list[str]
    sequence: int = 0  # Sequences are numbered in the order in which they begin.


@dataclass(frozen=True)
class Budget:
    """A budget limits the tokens of each sequence of an episode."""

    prompt_tokens: int
    new_tokens: int  # sampled and observed together
    vocabulary: int  # every id must be below this


class PromptTooLong(ValueError):
    """A sequence cannot begin, because its prompt leaves no room for a whole response."""


class TooManyTurns(RuntimeError):
    """The episode's code keeps asking for turns, although it only gets empty ones."""


Sampler = Callable[[TurnRequest], Awaitable[tuple[list[int], str]]]
RunTool = Callable[[ToolCall], Awaitable[str]]
# It gets the messages of a sequence so far and the ids that are added, and returns all messages.
Narrator = Callable[[Chat, list[int]], Chat]


@dataclass
class _Sequence:
    number: int
    tokens_left: int
    ids: list[int] = field(default_factory=list)
    chat: Chat = field(default_factory=list)
    is_sampling: bool = False  # This stays true if the turn is abandoned, so nothing extends it.


class Episode:
    """This class holds one episode while it is played, whatever kind of code drives it."""

    def __init__(
        self,
        prompt: Prompt,
        budget: Budget,
        settings: EnvSettings,
        dialect: Dialect,
        sample: Sampler,
    ) -> None:
        self.reference = json.loads(prompt.reference)
        self.row, self.parts = self.reference["row"], PromptParts(**self.reference.get("parts", {}))
        self.prompt, self.settings, self.dialect = list(prompt.tokens), settings, dialect
        self.run_tool: RunTool | None = None  # This is set if `env` has tools.
        self.figures: dict[str, float] = Counter()  # type: ignore[assignment]
        self.turns = 0
        self.finish: str | None = None
        self.has_met_limit = False  # Unlike `finish`, this outlasts the later turns.
        self._budget, self._sample = budget, sample
        # The row's images go with every request, so their placeholders must be in each.
        self._opening = self.prompt if prompt.images else []
        self._sequences: list[_Sequence] = []
        self._by_last_turn: dict[int, _Sequence] = {}  # The one that answered last is at the end.
        self._requests = itertools.count()
        self._answers: dict[int, TurnEnd | None] = {}  # by request; None is a turn without tokens
        self._empty_turns = self._pauses = 0
        self._clock: asyncio.Timeout | None = None

    @property
    def last_sequence(self) -> int | None:
        """This is the number of the sequence whose turn ended last, if any turn has ended."""
        return next(reversed(self._by_last_turn), None)

    @property
    def answers(self) -> list[TurnEnd | None]:
        """These say where the turns ended, in the order of asking. An empty turn has no end."""
        return [end for _, end in sorted(self._answers.items())]

    def messages(self) -> Chat:
        """Return the messages of all sequences, so ordered that the last turn is at the end."""
        sequences = self._by_last_turn.values()
        if len(self._sequences) == 1:
            return self._sequences[0].chat
        return [message | {"sequence": x.number} for x in sequences for message in x.chat]

    async def take_turn(
        self,
        ids: list[int],
        stop: list[str],
        max_tokens: int | None,
        tools: list[Any],
        narrate: Narrator,
    ) -> Turn:
        """Sample after `ids`, in the longest sequence that they extend, or else in a new one.

        The turn has no tokens if the episode has used up its turns, or the sequence its tokens.
        """
        sequence = self._sequence_for(ids)
        added = ids[len(sequence.ids) :]
        if not all(0 <= token < self._budget.vocabulary for token in added):
            raise ValueError("ids has a token that is outside the model's vocabulary.")
        room = sequence.tokens_left - (len(added) if sequence.ids else 0)
        if room <= 0 or self.turns == self.settings.max_turns:
            return self._empty_turn("length" if room <= 0 else "turns")
        if not sequence.ids:
            self._check_prompt(ids)
            self._sequences.append(sequence)

        request = next(self._requests)
        order = TurnRequest(added, min(room, max_tokens or room), stop, sequence.number)
        self.turns, self._empty_turns, sequence.is_sampling = self.turns + 1, 0, True
        with self.clock_paused():
            tokens, finish = await self._sample(order)
        reply = self.dialect.read(tokens, tools, stop)
        sequence.is_sampling, sequence.tokens_left = False, room - len(tokens)
        sequence.ids, sequence.chat = ids + tokens, [*narrate(sequence.chat, added), reply.message]
        length = self._budget.new_tokens - sequence.tokens_left
        self._answers[request] = (sequence.number, length) if tokens else None
        self._by_last_turn.pop(sequence.number, None)
        self._by_last_turn[sequence.number] = sequence
        self.has_met_limit |= sequence.tokens_left == 0 and finish == "length"
        self.finish = "turns" if self.finish == "turns" else finish
        text = self.dialect.renderer.tokenizer.decode(tokens, skip_special_tokens=True)
        return Turn(tokens, text, finish, reply)

    async def under_clock(self, work: Awaitable[Any]) -> Any:
        """Await the user's code, which may take `env.timeout_s` between any two turns."""
        try:
            async with asyncio.timeout(self.settings.timeout_s) as self._clock:
                return await work
        finally:
            self._clock = None

    @contextlib.contextmanager
    def clock_paused(self) -> Iterator[None]:
        """Stop the clock during a wait that has a deadline of its own, and then start it anew."""
        self._count_pauses(+1)
        try:
            yield
        finally:
            self._count_pauses(-1)

    def _count_pauses(self, change: int) -> None:
        self._pauses += change
        if self._clock is not None and not self._clock.expired():
            deadline = asyncio.get_running_loop().time() + self.settings.timeout_s
            self._clock.reschedule(None if self._pauses else deadline)

    def _sequence_for(self, ids: list[int]) -> _Sequence:
        extended = [x for x in self._sequences if not x.is_sampling and ids[: len(x.ids)] == x.ids]
        new = _Sequence(len(self._sequences), self._budget.new_tokens)
        return max(extended, key=lambda sequence: len(sequence.ids), default=new)

    def _check_prompt(self, ids: list[int]) -> None:
        if ids[: len(self._opening)] != self._opening:
            raise ValueError(
                "The row has images, so each sequence must start with the row's own prompt. Return "
                "None from reset, or start the ids with generate.prompt."
            )
        limit = self._budget.prompt_tokens
        problem = f"A sequence's prompt has {len(ids)} tokens, and may have from 1 to {limit}."
        if not ids:
            raise ValueError(problem)
        if len(ids) > limit:
            self.finish, self.has_met_limit = "length", True
            raise PromptTooLong(problem)

    def _empty_turn(self, reason: str) -> Turn:
        self._empty_turns += 1
        self.finish, self.has_met_limit = reason, True
        if self._empty_turns > MOST_EMPTY_TURNS:
            raise TooManyTurns(
                f"The model was called again after it gave {MOST_EMPTY_TURNS} empty turns. The "
                "episode has reached env.max_turns or rollout.max_new_tokens, and must end."
            )
        self._answers[next(self._requests)] = None
        return Turn([], "", reason)
