"""One sentence on what limits a run's throughput."""

from typing import Any

from asyncrl.config import Config

BUSY = 0.85
OFTEN = 0.3  # of steps


def verdict(config: Config, metrics: list[dict[str, Any]]) -> str:
    rows = metrics[len(metrics) // 2 :]
    if not rows:
        return "No step has ended yet."
    seconds = sum(row["step_s"] for row in rows)
    rollout, learner = (
        sum(row[f"busy/{side}"] * row["step_s"] for row in rows) / seconds
        for side in ("rollout", "learner")
    )
    had_overdue = sum(bool(row.get("overdue/groups")) for row in rows) / len(rows)
    staleness = config.staleness
    if learner >= BUSY:
        return (
            f"The learner limits it, busy {learner:.0%} of the time: raise learner.data_parallel."
        )
    idle = f"the learner is idle {1 - learner:.0%} of the time"
    if staleness.max_lag < staleness.publish_every:
        return f"Sampling and training take turns, and {idle}: raise staleness.max_lag."
    if staleness.overdue == "wait" and had_overdue >= OFTEN:
        return (
            f"{had_overdue:.0%} of steps wait for a slow group, and {idle}: raise "
            "staleness.max_lag, or set staleness.overdue=split."
        )
    if rollout < BUSY:
        return (
            f"The bound limits it, since the replicas are idle {1 - rollout:.0%} of the time and "
            f"{idle}: raise staleness.max_lag."
        )
    return f"Sampling limits it, and {idle}: raise rollout.replicas."
