"""A user's advantage function gives each response a number, or a number for each sampled token."""

import inspect
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncrl.algo.streams import token_advantages, token_rewards
from asyncrl.errors import RunError
from asyncrl.tasks.user_code import call_setting, import_name
from asyncrl.trajectory import Trajectory


@dataclass(frozen=True)
class SampledTokens:
    """The function may ask for these arrays, which have an entry for each sampled token."""

    ids: np.ndarray
    logprobs: np.ndarray  # under the sampler
    rewards: np.ndarray  # They add up to the response's reward.


class OwnAdvantage:
    """This wrapper calls the user's function on a group, and raises `RunError` if that fails."""

    def __init__(self, name: str) -> None:
        self._function = import_name("algo.advantage", name)
        # The first two parameters get the rewards and the lengths, whatever they are called.
        self._wants_tokens = "responses" in list(inspect.signature(self._function).parameters)[2:]

    def __call__(self, responses: Sequence[Trajectory]) -> list[float | np.ndarray]:
        rewards, lengths = [x.reward or 0.0 for x in responses], [x.sampled for x in responses]
        more = {"responses": list(map(_sampled_tokens, responses))} if self._wants_tokens else {}
        values = call_setting(
            "algo.advantage",
            lambda: list(map(_as_array, self._function(rewards, lengths, **more))),
        )
        with np.errstate(over="ignore"):
            are_finite = all(np.isfinite(x.astype(np.float32)).all() for x in values)
        if len(values) != len(rewards) or not are_finite:
            raise RunError(
                f"algo.advantage must give a finite number for each of {rewards}, not "
                f"{reprlib.repr([x.tolist() for x in values])}."
            )
        for value, length in zip(values, lengths, strict=True):
            if value.size != 1 and value.shape != (length,):
                raise RunError(
                    f"algo.advantage must give a response of {length} sampled tokens one number "
                    f"or {length}, not an array of shape {value.shape}."
                )
        return [x.item() if x.size == 1 else x for x in values]


def set_advantage(response: Trajectory, advantage: float | np.ndarray) -> None:
    """Values for each token go into a stream, and their mean stands for the response."""
    if not isinstance(advantage, np.ndarray):
        response.advantage = advantage
        return
    response.advantage = float(advantage.mean()) if advantage.size else 0.0
    for sequence in response.sequences:
        mask, values = sequence.loss_mask, np.zeros(len(sequence.tokens), np.float32)
        values[mask], advantage = np.split(advantage, [mask.sum()])
        sequence.streams[token_advantages.STREAM.name] = values.tobytes()


def _as_array(value: Any) -> np.ndarray:
    """NumPy cannot read a tensor that is in bfloat16 or has a gradient, so that becomes a list."""
    return np.asarray(value.tolist() if hasattr(value, "tolist") else value, float)


def _sampled_tokens(response: Trajectory) -> SampledTokens:
    sequences = response.sequences
    rewards = np.concatenate([token_rewards.placed_on_loss_tokens(x) for x in sequences])
    rewards[-1:] += (response.reward or 0.0) - rewards.sum()
    return SampledTokens(
        np.concatenate([np.asarray(x.tokens)[x.loss_mask] for x in sequences]),
        np.concatenate([np.asarray(x.logprobs)[x.loss_mask] for x in sequences]),
        rewards,
    )
