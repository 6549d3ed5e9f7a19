"""The rule that cuts a step's groups into rounds. The learner and the planner both apply it.

A round is one trip of some micro-batches through the learner's pipeline. The learner trains on a
step in several rounds, so that it can begin before the step's last group has been sampled.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from asyncrl.config.schema import LearnerSettings

MICRO_BATCHES_PER_STAGE = 4


def pass_size(prompt: int, lengths: list[int], shares: bool) -> tuple[int, float]:
    """Count the tokens that a pass computes for some responses, and the pairs that attend."""
    prompts = min(len(lengths), 1) if shares else len(lengths)
    pairs = prompts * prompt**2 / 2 + sum(length * (prompt + length / 2) for length in lengths)
    return prompts * prompt + sum(lengths), pairs


@dataclass(frozen=True)
class RoundRule:
    """The rule says how many tokens fill a round, and whether a round waits until it is full."""

    full_tokens: int  # a round has this limit, because a stop waits for its end
    is_pipelined: bool

    @classmethod
    def of(cls, settings: LearnerSettings) -> Self:
        batches = MICRO_BATCHES_PER_STAGE * settings.pipeline_parallel * settings.data_parallel
        return cls(batches * settings.micro_batch_tokens, settings.pipeline_parallel > 1)

    def groups_in_next_round(self, waiting_tokens: Iterable[int], ends_step: bool) -> int:
        """Count how many of the waiting groups, each given by its tokens, are trained on now.

        `ends_step` says that the step will get no more groups than those that are waiting.
        """
        count = total = 0
        for count, tokens in enumerate(waiting_tokens, start=1):
            total += tokens
            if total >= self.full_tokens:
                return count
        # Each round drains the pipeline, so a pipeline waits for a full one unless it is the last.
        return count if ends_step or not self.is_pipelined else 0
