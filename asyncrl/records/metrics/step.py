"""The parts of a step's metrics row that the queue measures."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from asyncrl.records.metrics.scores import score_means
from asyncrl.trajectory import Group, Trajectory

REWARD_BY_SOURCE, SHARE_BY_SOURCE = "reward/by_source/", "share/by_source/"
# The other metrics are about sampling or rewards, and so mean nothing in supervised training.
SUPERVISED_METRICS = (
    *("step", "time_s", "step_s", "skipped", "lr", "loss", "loss/scale", "grad_norm", "entropy"),
    *("tokens/trained", "tokens/packed", "tokens/response", "turns/mean", "sequences/mean"),
    *("busy/learner", "messages/refused"),
)


def batch_metrics(step: int, groups: list[Group]) -> dict[str, float | None]:
    """Describe the rewards, lags and lengths of the responses that a step trained on."""
    responses = [trajectory for group in groups for trajectory in group.trajectories]
    sequences = [sequence for response in responses for sequence in response.sequences]
    lags = step - 1 - np.concatenate([np.asarray(x.versions)[x.loss_mask] for x in sequences])
    sampled = sum(response.sampled for response in responses)
    observed = sum(len(sequence.tokens) for sequence in sequences) - sampled
    spanning = [r for r in responses if len(_first_and_last_versions(r)) > 1]
    return {
        "reward/mean": sum(r.reward or 0.0 for r in responses) / len(responses),
        "lag/max": int(lags.max()) if len(lags) else None,
        "lag/mean": float(lags.mean()) if len(lags) else None,
        "tokens/response": sampled / len(responses),
        "responses/truncated": sum(r.finish == "length" for r in responses) / len(responses),
        "responses/multi_version": len(spanning) / len(responses),
        "tokens/observed": observed / len(responses),
        "turns/mean": sum(response.turns for response in responses) / len(responses),
        "sequences/mean": len(sequences) / len(responses),
        **score_means(responses),
    }


def source_metrics(groups: list[Group], labels: list[str]) -> dict[str, float]:
    """Return each source's share of a step's groups, and its mean reward if it had responses."""
    rewards: dict[int, list[float]] = defaultdict(list)
    for group in groups:
        rewards[group.prompt.source_number] += [x.reward or 0.0 for x in group.trajectories]
    seats = Counter(group.prompt.source_number for group in groups if group.takes_seat)
    row = {REWARD_BY_SOURCE + labels[x]: sum(rewards[x]) / len(rewards[x]) for x in sorted(rewards)}
    total = max(1, seats.total())
    return row | {SHARE_BY_SOURCE + label: seats[x] / total for x, label in enumerate(labels)}


def supervised_metrics(row: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    """Keep the part of a step's row that describes supervised training, and add the epoch."""
    prefixes = ("groups/", SHARE_BY_SOURCE)
    kept = {x: row[x] for x in row if x in SUPERVISED_METRICS or x.startswith(prefixes)}
    return kept | {"epoch": max(group.epoch for group in groups)}


def _first_and_last_versions(response: Trajectory) -> set[int]:
    return {x.versions[end] for x in response.sequences if x.versions for end in (0, -1)}


class Meter:
    """Accounts for a run's time. It counts from when the first replica serves a version."""

    def __init__(self, time_s: float) -> None:
        self.time_s = time_s
        self.tokens_sampled = 0
        self.sampling = 0.0  # the share of the replicas that have work
        self.is_training = False
        self._counted_until: float | None = None
        self._seconds: dict[str, float] = defaultdict(float)

    def start(self, now: float) -> None:
        if self._counted_until is None:
            self._counted_until = now

    def count_until(self, now: float) -> None:
        """Count the time since the last call, as spent in the way that the attributes say."""
        if self._counted_until is not None:
            elapsed, self._counted_until = now - self._counted_until, now
            self.time_s += elapsed
            self._seconds["step"] += elapsed
            self._seconds["rollout"] += elapsed * (self.sampling > 0)
            self._seconds["replicas"] += elapsed * self.sampling
            self._seconds["learner"] += elapsed * self.is_training
            self._seconds["both"] += elapsed * (self.sampling > 0 and self.is_training)

    def close_step(self) -> dict[str, float]:
        """Return the step's figures of time, and start counting for the next step."""
        duration = max(self._seconds["step"], 1e-9)
        row = {
            "time_s": self.time_s,
            "step_s": duration,
            "tokens/sampled_per_s": self.tokens_sampled / duration,
        }
        for side in ("rollout", "replicas", "learner", "both"):
            row[f"busy/{side}"] = self._seconds[side] / duration
        self._seconds.clear()
        self.tokens_sampled = 0
        return row
