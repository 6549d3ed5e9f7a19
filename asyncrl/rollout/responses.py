"""This module decodes a finished trajectory into the `Response` that a reward looks at."""

from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

from asyncrl.tasks.rewards.response import Response
from asyncrl.trajectory import Prompt, Trajectory


class ResponseDecoder:
    """A decoder gives the text without special tokens, and with them if the model wrote any."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> None:
        self.tokenizer, self._stop_tokens = tokenizer, stop_tokens
        added = tokenizer.get_added_tokens_decoder()
        self._specials = {number for number, token in added.items() if token.special}

    def response_of(
        self, trajectory: Trajectory, prompt: Prompt, reference: dict[str, Any], max_new_tokens: int
    ) -> Response:
        """The text and the tokens are those of the sequence that had the last turn."""
        last = trajectory.sequences[trajectory.last_sequence]
        before, tokens = last.prompt_in(prompt).tolist(), last.tokens.tolist()
        last_turn = verbatim_last_turn = None
        if last.observations:
            after = tokens[last.observations[-1][1] :]
            last_turn, verbatim_last_turn = self._plain(after), self._verbatim(after)
        return Response(
            text=self._plain(tokens),
            reference=reference,
            prompt_text=self.tokenizer.decode(before, skip_special_tokens=False),
            tokens=tokens,
            max_new_tokens=max_new_tokens,
            finish=trajectory.finish or "length",
            turns=trajectory.turns,
            env_reward=trajectory.env_reward,
            prompt_tokens=before,
            last_turn=last_turn,
            verbatim_text=self._verbatim(tokens),
            verbatim_last_turn=verbatim_last_turn,
            messages=trajectory.chat,
            ended_turns=len(trajectory.turn_ends) or trajectory.turns,
            env_turn_rewards=trajectory.env_turn_rewards or None,
        )

    def _plain(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _verbatim(self, tokens: list[int]) -> str | None:
        written = tokens[:-1] if tokens and tokens[-1] in self._stop_tokens else tokens
        if self._specials.isdisjoint(written):
            return None
        return self.tokenizer.decode(written, skip_special_tokens=False)
