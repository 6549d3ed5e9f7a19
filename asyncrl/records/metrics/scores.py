"""Figures about rewards: the means of their parts, and an evaluation's."""

import statistics
from collections import defaultdict
from typing import Any, TypeGuard

from asyncrl.trajectory import LARGEST_SCORE, Trajectory

MOST_ERRORS = 0.1  # the share of a set's responses that may go unscored


def is_usable(score: float | None) -> TypeGuard[float]:
    """Say whether a reward or a sub-score is finite, and small enough to compute with."""
    return score is not None and abs(score) <= LARGEST_SCORE


def score_means(responses: list[Trajectory]) -> dict[str, float]:
    """Return the mean of each sub-score and each episode's figure, wherever it is finite."""
    values = defaultdict(list)
    for response in responses:
        scores = {f"scores/{name}": value for name, value in response.scores.items()}
        for name, value in (scores | response.figures).items():
            if is_usable(value):
                values[name].append(value)
    return {name: statistics.fmean(values[name]) for name in sorted(values)}


def eval_metrics(responses: list[Trajectory], samples: int, pass_score: float) -> dict[str, Any]:
    """`responses` has each prompt's samples side by side. An error is left out, and is no 0."""
    by_prompt = []
    for first in range(0, len(responses), samples):
        rewards = [response.reward for response in responses[first : first + samples]]
        if usable := [reward for reward in rewards if is_usable(reward)]:
            by_prompt.append(usable)
    mean = passed = None
    if by_prompt:
        mean = statistics.fmean(map(statistics.fmean, by_prompt))
        passed = statistics.fmean(max(rewards) >= pass_score for rewards in by_prompt)
    return {
        "reward/mean": mean,
        f"mean@{samples}": mean,
        f"pass@{samples}": passed,
        "prompts": len(responses) // samples,
        "samples": samples,
        "reward/errors": len(responses) - sum(map(len, by_prompt)),
        "tokens/response": statistics.fmean(response.sampled for response in responses),
    } | score_means(responses)


def score_of(rows: list[dict[str, Any]]) -> float | None:
    """A version's score is the mean over its evaluation sets, unless much went unscored.

    A higher score is always better, so that of a held-out loss is its negative.
    """
    if "loss" in rows[0]:
        losses = [row["loss"] for row in rows]
        return None if None in losses else -statistics.fmean(losses)
    for row in rows:
        if row["reward/errors"] > MOST_ERRORS * row["prompts"] * row["samples"]:
            return None
    return statistics.fmean(row["reward/mean"] for row in rows)


def scores_of_versions(evals: list[dict[str, Any]]) -> dict[int, float | None]:
    rows = defaultdict(list)
    for row in evals:
        rows[row["version"]].append(row)
    return {version: score_of(rows[version]) for version in rows}
