"""This module tokenises a dialogue, and finds the tokens of the assistant's turns.

Each turn is learnt after exactly the text that the chat template would prompt it with. Turns share
one sequence for as long as that text only grows. If the template rewrites an earlier turn, as
Qwen3's drops old thinking, the next turn starts a further sequence.
"""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from asyncrl.tasks.data.dialogues import ChatDialogue, Dialogue, TextDialogue
from asyncrl.tasks.data.render import MARK, Renderer

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")

Stretch = tuple[int, int]  # a start and an end


class MaskedSequence(Struct, array_like=True):
    """This record holds a whole sequence's ids, and the stretches of them that have a loss."""

    tokens: list[int]
    trained: list[Stretch]


class MaskedText(NamedTuple):
    text: str
    trained: list[Stretch]  # These count characters.


class LossMasker:
    """A masker turns dialogues into sequences, or raises ValueError with what is wrong."""

    def __init__(self, renderer: Renderer, stop_tokens: list[int]) -> None:
        self._renderer, tokenizer = renderer, renderer.tokenizer
        self._stops = [text for token in stop_tokens if (text := tokenizer.decode([token]))]
        self._stops.sort(key=lambda text: text != tokenizer.eos_token)

    def sequences_of(self, dialogue: Dialogue) -> list[MaskedSequence]:
        if isinstance(dialogue, TextDialogue):
            return [self._plain(dialogue)]
        return [self._tokenised(text) for text in self._texts_of(dialogue)]

    def _plain(self, dialogue: TextDialogue) -> MaskedSequence:
        """The prompt keeps the ids that it has alone, which are those that sampling starts from."""
        renderer, response = self._renderer, self._ended(dialogue.response, "user")
        prompt, joined = renderer.encode_prompts([dialogue.prompt, dialogue.prompt + response])
        if not prompt:
            raise ValueError("its prompt has no tokens")
        if joined[: len(prompt)] != prompt or joined == prompt:
            joined = prompt + renderer.encode(response)
        return MaskedSequence(joined, [(len(prompt), len(joined))])

    def _texts_of(self, dialogue: ChatDialogue) -> list[MaskedText]:
        texts: list[MaskedText] = []
        chat, shown = dialogue.messages, 0
        for turn in dialogue.turns:
            prompt = self._renderer.before_reply(chat[:turn], dialogue.tools)
            whole = self._renderer.apply(chat[: turn + 1], dialogue.tools, is_over=True)
            if not whole.startswith(prompt):
                raise ValueError(_explain_mismatch(prompt, whole))
            for message in chat[shown:turn]:
                _require(message, prompt, () if message["role"] == "assistant" else ("content",))
            _require(chat[turn], whole[len(prompt) :], ("content", "tool_calls", *THINKING_KEYS))
            next_role = "tool" if chat[turn].get("tool_calls") else "user"
            text, shown = prompt + self._ended(whole[len(prompt) :], next_role), turn
            earlier = texts.pop().trained if texts and prompt.startswith(texts[-1].text) else []
            texts.append(MaskedText(text, [*earlier, (len(prompt), len(text))]))
        return texts

    def _ended(self, reply: str, next_role: str) -> str:
        """Cut a reply after the mark at which a sampler would stop, or add that mark."""
        marks, end, ends = [*self._stops, *self._template_marks], len(reply.rstrip()), {}
        while mark := next((x for x in marks if reply.endswith(x, 0, end)), None):
            ends[end], end = mark, len(reply[: end - len(mark)].rstrip())
        stops = [end for end, mark in ends.items() if mark in self._stops]
        return reply[: min(stops or ends)] if ends else reply + self._closing(next_role)

    @functools.cached_property
    def _template_marks(self) -> list[str]:
        """The template closes a reply with these special tokens."""
        renderer = self._renderer
        return renderer.special_tokens.findall(renderer.after_reply()) if renderer.template else []

    def _closing(self, next_role: str) -> str:
        """Choose a turn's last token. In GLM's template, that is the next message's first."""
        chat = [("user", "?"), ("assistant", MARK), (next_role, "?")]
        with contextlib.suppress(Exception):  # There may be no template, or no such role.
            messages = [{"role": role, "content": text} for role, text in chat]
            after = self._renderer.apply(messages, []).partition(MARK)[2].lstrip()
            if self._renderer.template:
                return next(x for x in [*self._stops, *self._template_marks] if after.startswith(x))
        if not self._stops:
            raise ValueError("the model has no stop token. Set model.overrides.eos_token_id")
        return self._stops[0]

    def _tokenised(self, masked: MaskedText) -> MaskedSequence:
        """A token that spans the start of a turn belongs to the turn."""
        tokens, offsets = self._renderer.encode_with_offsets(masked.text)
        starts, ends = np.array(offsets).T
        mask = np.zeros(len(tokens) + 1, bool)
        for start, end in masked.trained:
            mask[:-1] |= (ends > start) & (starts < end)
        if mask[0] or not mask.any():
            raise ValueError("its prompt or its assistant's turn has no tokens")
        edges = (np.flatnonzero(np.diff(mask)) + 1).tolist()
        return MaskedSequence(tokens, list(zip(edges[::2], edges[1::2], strict=True)))


def _require(message: dict[str, Any], rendered: str, keys: tuple[str, ...]) -> None:
    """Refuse a message of which the chat template shows the model only a part."""
    for key in filter(message.get, keys):
        if key == "tool_calls":
            wanted = [call["function"]["name"] for call in message[key]]
        else:  # Templates trim text, escape it, and move the marks around thinking.
            words = str(message[key]).replace("<think>", " ").replace("</think>", " ").split()
            wanted = list(itertools.islice(filter(_is_plain_word, words), 8))
        if not all(text in rendered for text in wanted):
            raise ValueError(
                f"the chat template leaves out some of the {key} of the {message['role']}'s "
                "message. Set data.chat_template to a template that shows it"
            )


def _is_plain_word(word: str) -> bool:
    return word.isascii() and word.isalnum()


def _explain_mismatch(prompt: str, whole: str) -> str:
    same = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), 0)
    start = max(0, (same or min(len(prompt), len(whole))) - 20)
    return (
        f"the chat template prompts a turn with {prompt[start : start + 60]!r}, and writes "
        f"{whole[start : start + 60]!r} there once the turn has ended. Change "
        "data.chat_template_args or data.chat_template so that the two agree"
    )
