"""An episode samples through `generate`, which keeps the trained ids equal to the sampled ones."""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from asyncrl.config.task import EnvSettings
from asyncrl.tasks.data.chats import Chat, as_prompt
from asyncrl.tasks.data.prompt_parts import NO_PARTS, PromptParts
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row


@dataclass(frozen=True)
class Turn:
    """A turn is what the model said in answer to one call of `generate`."""

    tokens: list[int]
    text: str  # without special tokens
    finish: str  # "stop"; "length"; or with no tokens, "turns"


@dataclass(frozen=True)
class TurnRequest:
    """This record tells the sampler what to append to an episode, and how far to sample then."""

    added: list[int]  # the prompt before the first turn, and an observation before a later one
    max_tokens: int
    stop: list[str]


@dataclass(frozen=True)
class Budget:
    """A budget limits the tokens of one episode."""

    prompt_tokens: int
    new_tokens: int  # sampled and observed together
    vocabulary: int  # every id must be below this


Sampler = Callable[[TurnRequest], Awaitable[tuple[list[int], str]]]


class Generate:
    """This is the `generate` that an episode's code gets. It serves that episode alone."""

    def __init__(
        self,
        prompt: list[int],
        row: Row,
        budget: Budget,
        settings: EnvSettings,
        renderer: Renderer,
        sample: Sampler,
        parts: PromptParts = NO_PARTS,
        has_images: bool = False,
    ) -> None:
        self.prompt, self._parts = prompt, parts
        # The row's images go with every request, so their placeholders must be in each.
        self._opening = list(prompt) if has_images else []
        self._row, self._budget, self._settings = row, budget, settings
        self._renderer, self._sample = renderer, sample
        self._context: list[int] = []
        self._tokens_left = budget.new_tokens
        self._turns = 0
        self._finish: str | None = None
        self._is_sampling = self._has_refused = False
        self._clock: asyncio.Timeout | None = None  # runs while the user's code does

    async def __call__(
        self, ids: Sequence[int], stop: str | Sequence[str] = (), max_tokens: int | None = None
    ) -> Turn:
        """Sample the next turn after `ids`, which must extend the episode's tokens so far.

        The turn has no tokens if the episode has used up its turns or its tokens.
        """
        added = self._new_part_of([operator.index(token) for token in ids])
        if max_tokens is not None and max_tokens < 1:
            raise ValueError("max_tokens must be at least 1.")
        room = self._tokens_left - (len(added) if self._turns else 0)
        if room <= 0 or self._turns == self._settings.max_turns:
            if self._has_refused:
                raise RuntimeError("generate was called again after it gave an empty turn.")
            self._has_refused = True
            self._finish = "length" if room <= 0 else "turns"
            return Turn([], "", self._finish)

        stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._set_sampling(True)
        tokens, self._finish = await self._sample(
            TurnRequest(added, min(room, max_tokens or room), stops)
        )
        self._set_sampling(False)
        self._context += added + tokens
        self._tokens_left, self._turns = room - len(tokens), self._turns + 1
        text = self._renderer.tokenizer.decode(tokens, skip_special_tokens=True)
        return Turn(tokens, text, self._finish)

    def encode(self, text: str) -> list[int]:
        """Return an observation's ids, which can be appended as they are."""
        return self._renderer.encode_observation(text, self._settings.max_observation_tokens)

    def render(self, prompt: str | Chat) -> list[int]:
        """Return the ids of a first prompt, templated as a row's would be."""
        text = self._renderer.text(as_prompt(prompt), self._row, self._parts)
        text = text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates
        return self._renderer.encode_prompts([text])[0]

    def reply(self, messages: str | Chat) -> list[int]:
        """Return the ids that close the model's turn, say these messages, and open its next."""
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not all(isinstance(message.get("content"), str) for message in chat):
            raise ValueError("An observation must be text. Only a row's prompt can have images.")
        limit = self._settings.max_observation_tokens
        return self._renderer.between_turns(chat, self._context[-1], limit)

    def _new_part_of(self, ids: list[int]) -> list[int]:
        if self._is_sampling:
            raise RuntimeError("An episode is one sequence, so it can await one turn at a time.")
        if ids[: len(self._context)] != self._context:
            raise ValueError("ids must start with the last call's ids and the tokens that it gave.")
        if ids[: len(self._opening)] != self._opening:
            raise ValueError(
                "The row has images, so the episode must start with the row's own prompt. Return "
                "None from reset, or start the ids with generate.prompt."
            )
        added = ids[len(self._context) :]
        if not all(0 <= token < self._budget.vocabulary for token in added):
            raise ValueError("ids has a token that is outside the model's vocabulary.")
        if not self._turns and not 0 < len(added) <= self._budget.prompt_tokens:
            raise ValueError(
                f"The first prompt has {len(added)} tokens, and may have from 1 to "
                f"{self._budget.prompt_tokens}."
            )
        return added

    def _set_sampling(self, is_sampling: bool) -> None:
        self._is_sampling = is_sampling
        if self._clock is not None:
            deadline = asyncio.get_running_loop().time() + self._settings.timeout_s
            self._clock.reschedule(None if is_sampling else deadline)
