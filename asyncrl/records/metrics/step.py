"""The parts of a step's metrics row that the queue measures."""

import time
from collections import defaultdict

import numpy as np

from asyncrl.records.metrics.scores import score_means
from asyncrl.trajectory import Group


def batch_metrics(step: int, groups: list[Group]) -> dict[str, float | None]:
    responses = [trajectory for group in groups for trajectory in group.trajectories]
    lags = step - 1 - np.concatenate([np.asarray(r.versions)[r.loss_mask] for r in responses])
    sampled = sum(response.sampled for response in responses)
    observed = sum(len(response.tokens) for response in responses) - sampled
    spanning = [r for r in responses if r.versions and r.versions[0] != r.versions[-1]]
    return {
        "reward/mean": sum(r.reward or 0.0 for r in responses) / len(responses),
        "lag/max": int(lags.max()) if len(lags) else None,
        "lag/mean": float(lags.mean()) if len(lags) else None,
        "tokens/response": sampled / len(responses),
        "responses/truncated": sum(r.finish == "length" for r in responses) / len(responses),
        "responses/multi_version": len(spanning) / len(responses),
        "tokens/observed": observed / len(responses),
        "turns/mean": sum(response.turns for response in responses) / len(responses),
        **score_means(responses),
    }


class Meter:
    """Where the time goes, on the queue's one clock."""

    def __init__(self, time_s: float) -> None:
        self.time_s = time_s
        self.tokens_sampled = 0
        self._last_update: float | None = None
        self._sampling, self._training = 0.0, False
        self._seconds: dict[str, float] = defaultdict(float)

    @property
    def now(self) -> float:
        return self.time_s + (time.monotonic() - self._last_update if self._last_update else 0.0)

    def start(self) -> None:
        if self._last_update is None:
            self._last_update = time.monotonic()

    def update(self, sampling: float, training: bool) -> None:
        """Book the time since the last call. From here, `sampling` of the replicas have work."""
        if self._last_update is not None:
            now = time.monotonic()
            elapsed, self._last_update = now - self._last_update, now
            self.time_s += elapsed
            self._seconds["step"] += elapsed
            self._seconds["rollout"] += elapsed * (self._sampling > 0)
            self._seconds["replicas"] += elapsed * self._sampling
            self._seconds["learner"] += elapsed * self._training
            self._seconds["both"] += elapsed * (self._sampling > 0 and self._training)
        self._sampling, self._training = sampling, training

    def close_step(self) -> dict[str, float]:
        self.update(self._sampling, self._training)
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
