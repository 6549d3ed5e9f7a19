"""An environment samples through `generate`, which also turns its text and tools into ids."""

import asyncio
import operator
from collections.abc import Sequence

from asyncrl.tasks.data.chats import Chat, as_chat, as_prompt
from asyncrl.tasks.envs.episode import Episode, Turn
from asyncrl.trajectory import Ints


class Generate:
    """This is the `generate` that an episode's code gets. It serves that episode alone."""

    def __init__(self, episode: Episode) -> None:
        self.prompt = list(episode.prompt)
        self._episode, self._renderer = episode, episode.dialect.renderer
        self._tools = [*self._renderer.tools, *episode.parts.tools]
        self._latest: Turn | None = None
        # This holds the messages that each list of ids from this object stands for.
        self._meanings: dict[bytes, Chat] = {}
        if prompt := episode.reference.get("prompt"):
            self._remember(self.prompt, as_chat(prompt))

    async def __call__(
        self, ids: Sequence[int], stop: str | Sequence[str] = (), max_tokens: int | None = None
    ) -> Turn:
        """Sample the next turn after `ids`. Ids that extend no sequence start another.

        The turn has no tokens if the episode has used up its turns, or the sequence its tokens.
        """
        if max_tokens is not None and max_tokens < 1:
            raise ValueError("max_tokens must be at least 1.")
        stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        ids = [operator.index(token) for token in ids]
        turn = await self._episode.take_turn(ids, stops, max_tokens, self._tools, self._narrate)
        self._latest = turn if turn.tokens else self._latest
        return turn

    def encode(self, text: str) -> list[int]:
        """Return an observation's ids, which can be appended as they are."""
        limit = self._episode.settings.max_observation_tokens
        return self._renderer.encode_observation(text, limit)

    def render(self, prompt: str | Chat) -> list[int]:
        """Return the ids of a sequence's prompt, templated as a row's would be."""
        prompt = as_prompt(prompt)
        text = self._renderer.text(prompt, self._episode.row, self._episode.parts)
        text = text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates
        return self._remember(self._renderer.encode_prompts([text])[0], as_chat(prompt))

    def reply(self, messages: str | Chat, after: Turn | None = None) -> list[int]:
        """Return the ids that close a turn, say these messages, and open the model's next turn.

        The turn is the one that ended last, unless `after` names another.
        """
        chat, turn = as_chat(messages), after or self._latest
        if not all(isinstance(message.get("content"), str) for message in chat):
            raise ValueError("An observation must be text. Only a row's prompt can have images.")
        if turn is None or not turn.tokens:
            raise ValueError("generate.reply needs a turn with tokens to reply to.")
        limit = self._episode.settings.max_observation_tokens
        chat = [x | {"content": self._renderer.as_plain_text(x["content"], limit)} for x in chat]
        ids = self._episode.dialect.ids_after(turn.reply, turn.tokens[-1], chat, self._tools)
        return self._remember(ids, chat)

    async def use_tools(self, turn: Turn) -> list[int]:
        """Run a turn's calls of the tools in `env`, and return the ids of the reply to them.

        The list is empty if the turn has no calls, or was cut off at a limit.
        """
        episode, calls = self._episode, turn.reply.calls
        if episode.run_tool is None or turn.finish != "stop" or not calls:
            return []
        results = [""] * len(calls)
        if episode.turns < episode.settings.max_turns:  # or nobody would read the results
            with episode.clock_paused():
                results = await asyncio.gather(*map(episode.run_tool, calls))
        answers = [call.answer(result) for call, result in zip(calls, results, strict=True)]
        return self.reply(answers, after=turn)

    def _remember(self, ids: list[int], messages: Chat) -> list[int]:
        self._meanings[Ints(ids).tobytes()] = messages
        return ids

    def _narrate(self, earlier: Chat, added: list[int]) -> Chat:
        """Ids that the environment put together by itself count as one message."""
        said = self._meanings.get(Ints(added).tobytes()) if added else []
        if said is None:
            text = self._renderer.tokenizer.decode(added, skip_special_tokens=True)
            said = [{"role": "tool" if earlier else "user", "content": text}]
        return earlier + said
