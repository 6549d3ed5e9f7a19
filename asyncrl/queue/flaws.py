"""This module decides whether finished responses can be trained on."""

from typing import NamedTuple

import numpy as np

from asyncrl.algo.filters import passes
from asyncrl.config.task import FilterSettings
from asyncrl.records.metrics.scores import is_usable
from asyncrl.trajectory import Trajectory

BY_CHOICE = ("filtered", "overdue")  # reasons to set a group aside that are common, and no fault


class Flaw(NamedTuple):
    """A flaw is the reason why a group is set aside."""

    reason: str  # as in the ledger
    detail: str


def first_flaw(responses: list[Trajectory], settings: FilterSettings) -> Flaw | None:
    """Find a number that cannot be trained on, or else see whether the filter keeps the group."""
    rewards = []
    # In a group that is scored as a whole, one response's error leaves the others without reward.
    responses = sorted(responses, key=lambda response: response.reward_error is None)
    for response in responses:
        if not all(np.isfinite(sequence.logprobs).all() for sequence in response.sequences):
            detail = "The engine returned a log-probability that is not finite."
            return Flaw("non_finite_logprob", detail)
        if response.reward is None:
            reason = "env_error" if response.finish == "error" else "reward_error"
            reason = "teacher_error" if response.teacher_failed else reason
            return Flaw(reason, response.reward_error or "")
        if not is_usable(response.reward):
            return Flaw("non_finite_reward", f"The reward was {response.reward}.")
        rewards.append(response.reward)
    name = settings.score
    if name is not None and any(name not in response.scores for response in responses):
        has = ", ".join(responses[0].scores) or "none"
        detail = f"The reward has no sub-score {name} for filter.score. It has: {has}."
        return Flaw("reward_error", detail)
    judged = rewards if name is None else [response.scores[name] for response in responses]
    return None if passes(judged, settings) else Flaw("filtered", "")
