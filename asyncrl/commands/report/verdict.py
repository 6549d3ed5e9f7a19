"""The report's verdict is one sentence on what limits a run's throughput."""

from typing import Any

from asyncrl.config import Config
from asyncrl.config.schema import obstacle_to_split

BUSY = 0.85
SETTINGS = (
    "staleness/max_lag",
    "staleness/publish_every",
    "staleness/overdue",
    "staleness/min_ess",
)
OFTEN = 0.3  # groups count as often overdue in this fraction of the steps


def verdict(config: Config, metrics: list[dict[str, Any]]) -> str:
    """Say what limited the second half of a run's steps, and which setting to change."""
    if not metrics:
        return "It has trained no step."
    if config.is_supervised:
        return "Nothing is sampled, so the learner limits it: raise learner.data_parallel."
    # Only steps with the same staleness settings as the last step count.
    last = [metrics[-1].get(key) for key in SETTINGS]
    rows = [
        row for row in metrics[len(metrics) // 2 :] if [row.get(key) for key in SETTINGS] == last
    ]
    seconds = sum(row["step_s"] for row in rows)
    learner = sum(row["busy/learner"] * row["step_s"] for row in rows) / seconds
    sampling = "busy/replicas" if all("busy/replicas" in row for row in rows) else "busy/rollout"
    rollout = sum(row[sampling] * row["step_s"] for row in rows) / seconds
    had_overdue = sum(bool(row.get("overdue/groups")) for row in rows) / len(rows)
    staleness = config.staleness
    if learner >= BUSY:
        return (
            f"The learner limits it, busy {learner:.0%} of the time: raise learner.data_parallel."
        )
    idle = f"the learner is idle {1 - learner:.0%} of the time"
    if staleness.max_lag < staleness.publish_every:
        return f"Sampling and training take turns, and {idle}: raise staleness.max_lag."
    can_split = config.batch.samples_per_prompt > 2 and not obstacle_to_split(config)
    waits = staleness.overdue == "wait" or (staleness.overdue == "split" and not can_split)
    if waits and had_overdue >= OFTEN:
        other = ", or set staleness.overdue=split" if can_split else ""
        waiting = f"{had_overdue:.0%} of steps wait for a slow group"
        return f"{waiting}, and {idle}: raise staleness.max_lag{other}."
    lead = rows[-1].get("staleness/lead", staleness.max_lag)
    if rollout < BUSY and lead < staleness.max_lag:
        both = f"the replicas are idle {1 - rollout:.0%} of the time and {idle}"
        if staleness.lead not in ("auto", lead) or (staleness.lead == "auto" and staleness.min_ess):
            return f"The lead is {lead}, and {both}: try a lower staleness.min_ess."
        if staleness.lead != "auto":
            return f"The lead limits it, since {both}: set staleness.lead=auto."
        return f"A lead above {lead} would gain little, though {both}: try a larger batch.prompts."
    if rollout < BUSY:
        return (
            f"The bound limits it, since the replicas are idle {1 - rollout:.0%} of the time and "
            f"{idle}: raise staleness.max_lag."
        )
    return f"Sampling limits it, and {idle}: raise rollout.replicas."
