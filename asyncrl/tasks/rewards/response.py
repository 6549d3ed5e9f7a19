"""What goes into a reward, and what comes out."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Response:
    text: str  # without special tokens
    reference: dict[str, Any]  # of its row; see `data.table.reference_of`
    prompt_text: str = ""  # as the model saw it
    tokens: list[int] = field(default_factory=list)
    max_new_tokens: int = 1
    finish: str = "stop"
    turns: int = 1
    env_reward: float | None = None
    prompt_tokens: list[int] = field(default_factory=list)
    last_turn: str | None = None  # of an episode with observations

    @property
    def conclusion(self) -> str:
        """Where a final answer counts: not in what a tool said."""
        return self.text if self.last_turn is None else self.last_turn

    @property
    def answer(self) -> Any:
        return self.reference["answer"]

    @property
    def chat(self) -> list[dict[str, Any]]:
        """The row's prompt, as messages."""
        prompt = self.reference["prompt"] or self.prompt_text
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    @property
    def question(self) -> str:
        return self.chat[-1]["content"]


@dataclass(frozen=True)
class Score:
    reward: float | None  # None: this function has nothing to say about this row
    parts: dict[str, float] = field(default_factory=dict)
