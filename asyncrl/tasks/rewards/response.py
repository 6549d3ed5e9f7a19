"""A reward takes a `Response` and gives a `Score`."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from asyncrl.tasks.data.chats import as_chat

OPENS_THINKING = re.compile(r"(<think>|\[THINK\])\s*\Z")


@dataclass(frozen=True)
class Response:
    """A response holds all that a reward may look at: the text, its tokens and its row."""

    text: str  # without special tokens
    reference: dict[str, Any]  # describes the row; see `data.table.reference_of`
    prompt_text: str = ""  # as the model saw it
    tokens: list[int] = field(default_factory=list)
    max_new_tokens: int = 1
    finish: str = "stop"
    turns: int = 1
    env_reward: float | None = None
    prompt_tokens: list[int] = field(default_factory=list)
    last_turn: str | None = None  # the model's last turn, if the episode had observations
    # These two keep special tokens, apart from a last stop token. None: there are no others.
    verbatim_text: str | None = None
    verbatim_last_turn: str | None = None
    messages: str = ""  # This JSON holds an episode's messages. It is empty for a single turn.
    # The terms with `batch: group` have given this response these scores already, by their names.
    group_scores: dict[str, "Score"] = field(default_factory=dict)
    ended_turns: int = 1  # This leaves out any turn that the episode's end cut off.
    env_turn_rewards: list[float] | None = None

    @property
    def as_produced(self) -> str:
        """This is the response with its special tokens, after any <think> that the prompt wrote."""
        opening = OPENS_THINKING.search(self.prompt_text[-100:])
        return (opening[0] if opening else "") + (self.verbatim_text or self.text)

    @property
    def conclusion(self) -> str:
        """This is the text in which a final answer counts, which leaves out what a tool said."""
        return self.text if self.last_turn is None else self.last_turn

    @property
    def conclusion_with_tags(self) -> str:
        """This is the conclusion with the tags that tell its thinking from its answer.

        A model that ends by itself has answered, even if it never closed the prompt's <think>.
        """
        if self.last_turn is not None:
            return self.verbatim_last_turn or self.last_turn
        return self.as_produced if self.finish == "length" else self.verbatim_text or self.text

    @property
    def answer(self) -> Any:
        return self.reference["answer"]

    @property
    def chat(self) -> list[dict[str, Any]]:
        """This is the row's prompt, as messages."""
        return as_chat(self.reference["prompt"] or self.prompt_text)

    @property
    def episode(self) -> list[dict[str, Any]]:
        """These are the episode's messages, or the row's chat and then a single turn."""
        if self.messages:
            return json.loads(self.messages)
        return [*map(dict, self.chat), {"role": "assistant", "content": self.text}]

    @property
    def question(self) -> str:
        """This is the text of the prompt's last message."""
        return self.chat[-1]["content"]


@dataclass(frozen=True)
class Score:
    """A score is one response's reward, with the named sub-scores that are logged beside it."""

    reward: float | None  # None: this function has nothing to say about this row
    parts: dict[str, float] = field(default_factory=dict)
    # These say which of the response's tokens and turns earned parts of `reward`.
    token_rewards: list[float] | None = None
    turn_rewards: list[float] | None = None
    failed_to_beat: list[int] = field(default_factory=list)  # as in a `Trajectory`


def valid_text(text: str) -> str:
    """Spell out lone surrogates, which neither a message nor a record can hold."""
    return text.encode(errors="backslashreplace").decode()
