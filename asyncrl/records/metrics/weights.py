"""How weights reached the replicas, and whether sampler and learner still agree."""

import statistics
from typing import Any

VERSIONS_REMEMBERED = 64


class Deliveries:
    """Measures how long new versions take to reach the replicas, and how long those pause."""

    def __init__(self) -> None:
        self._closed_at: dict[int, float] = {}
        self._pauses: list[float] = []
        self._delays: list[float] = []

    def step_closed(self, version: int, now: float) -> None:
        self._closed_at[version] = now
        self._closed_at.pop(version - VERSIONS_REMEMBERED, None)

    def served(self, version: int, pause_s: float, now: float) -> None:
        self._pauses.append(pause_s)
        if version in self._closed_at:
            self._delays.append(now - self._closed_at[version])

    def take_metrics(self) -> dict[str, float | None]:
        pauses, delays, self._pauses, self._delays = self._pauses, self._delays, [], []
        return {
            "weights/pause_s": statistics.fmean(pauses) if pauses else None,
            "weights/longest_pause_s": max(pauses, default=None),
            "weights/to_serving_s": max(delays, default=None),
        }


def drift_alarm(row: dict[str, Any], limit: float) -> str | None:
    """Return a warning if sampler and learner differ by more than `limit` on the same version."""
    gap = row.get("mismatch/gap_at_lag_0")
    if gap is None or gap <= limit:
        return None
    return (
        f"ALARM: in step {row['step']}, sampler and learner differ by {gap:.3g} on the same "
        f"version (weights.alarm_gap={limit:g}). A replica may hold other weights than it says."
    )
