"""This module predicts how long a run's recent groups would have taken at another lead.

Trying leads in the run itself would take thousands of steps, because one slow group changes a
step's time more than the lead does. A prediction can give every lead the same groups.

The replicas count as one engine, whose load is spread evenly. A group has a latency, which it
would take if load cost nothing, and a cost, which delays every group that runs beside it.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from asyncrl.config.schedule import round_up
from asyncrl.queue.scheduler.measured import Pace
from asyncrl.queue.scheduler.state import Limits

# A higher lead is worth its lag if it adds more to the throughput than both of these shares.
LEAST_GAIN = 0.018
GAIN_A_STEP = 0.007  # this gain is needed for each added step of lead
WARMUP_STEPS, FEWEST_STARTS, TIMED_STEPS = 32, 16, 64
REACH = 6  # a choice looks this far beyond twice the present lead
HIGHEST_LEAD = 128  # no higher lead is tried, since the queue waits for the prediction


class GroupWork(NamedTuple):
    """This record holds what one group took of the replicas."""

    longest: int  # the length of the group's longest response
    outside_s: float  # the time that its slowest response spent in tools and in its reward
    prompt: int
    tokens: int
    context_tokens: float  # the sum, over its tokens, of those that came before
    has_seat: bool  # false if the group was set aside, and another took its place

    @classmethod
    def of(cls, prompt: int, lengths: list[int], outside_s: float, has_seat: bool) -> Self:
        context = sum(length * (prompt + length / 2) for length in lengths)
        return cls(max(lengths, default=0), outside_s, prompt, sum(lengths), context, has_seat)


class ReplicaSetup(NamedTuple):
    """This record describes the replicas that are serving."""

    replicas: int
    keeps_cache: bool


def least_sufficient_lead(
    limits: Limits, fleet: ReplicaSetup, pace: Pace, groups: Sequence[GroupWork]
) -> int:
    """Return the least lead that no higher one would beat by enough to be worth its lag.

    It is never under `publish_every`. There the two sides would take turns, and a wrong prediction
    could halve the throughput.
    """
    least, seats = limits.publish_every, _seats(fleet, pace, groups)
    most = min(limits.max_lag, 2 * limits.lead_in_force + REACH, HIGHEST_LEAD)
    # Groups and steps repeat, and whole periods are timed, so that no lead gains at the edges.
    period = max(min(seats.shape[1] // limits.prompts, len(pace.learner_s)), 1)
    # Groups of one length end in waves, so the timing is a mean over several first steps.
    warmup, starts = max(WARMUP_STEPS, most), max(FEWEST_STARTS, most)
    timed = round_up(max(TIMED_STEPS, 2 * most), period)
    steps = warmup + starts + timed
    seats = seats[:, -period * limits.prompts :]
    seats = seats[:, np.arange((steps + most + 1) * limits.prompts) % seats.shape[1]]
    step_s = np.resize(pace.learner_s[-period:], steps).tolist()

    @functools.cache
    def seconds_at(lead: int) -> float:
        closes_s = np.cumsum(_play(lead, limits, pace.load_s, seats, step_s))[warmup:]
        return (closes_s[timed:] - closes_s[:starts]).mean()

    rungs = {min(least - 1 + 2**power, most) for power in range(1, most.bit_length() + 1)}

    def is_sufficient(lead: int) -> bool:
        return all(
            seconds_at(lead) / seconds_at(rung) - 1 <= max(LEAST_GAIN, GAIN_A_STEP * (rung - lead))
            for rung in sorted(rungs)
            if rung > lead
        )

    return least + bisect.bisect_left(range(least, most), True, key=is_sufficient)


def _seats(fleet: ReplicaSetup, pace: Pace, groups: Sequence[GroupWork]) -> np.ndarray:
    """Return what it takes to fill each seat, as four rows.

    They are its latency, its cost for each second of that, the slots that it holds on a replica,
    and what it costs to compute its cache again.
    """
    costs = pace.sampling
    longest, outside_s, prompt, tokens, context, has_seat = np.array(groups, float).T
    cost_s = costs.decode_token_s * tokens + costs.context_token_s * context
    by_group = np.stack(
        [
            costs.decode_step_s * longest + outside_s,
            (cost_s + costs.prefill_token_s * prompt) / fleet.replicas,
            (costs.decode_step_s * tokens + outside_s) / fleet.replicas,
            costs.prefill_token_s * (prompt + tokens / 2) / fleet.replicas,
        ]
    )
    # A seat takes its own group's time, and that of the groups that were set aside before it.
    ends = np.flatnonzero(has_seat) + 1
    starts = np.concatenate([[0], ends[:-1]])
    by_seat = np.add.reduceat(by_group[:, : ends[-1]], starts, axis=1)
    latency = by_seat[0] + pace.delivery_s + 1e-9
    recompute_s = by_seat[3] / (ends - starts) * (not fleet.keeps_cache)
    return np.stack([latency, by_seat[1] / latency, by_seat[2] / latency, recompute_s])


def _play(
    lead: int, limits: Limits, load_s: float, seats: np.ndarray, learner_s: list[float]
) -> list[float]:
    """Return the seconds that each step takes, from a start with nothing admitted."""
    latency, cost_rate, slots, recompute_s = seats
    prompts, seconds = limits.prompts, []
    admitted, ready, pause_s = 0, 0, 0.0
    # These three have an entry for each group that runs. `left` is the rest of its latency.
    running, deadlines, left = np.zeros(0, int), np.zeros(0, int), np.zeros(0)
    for version, step_s in enumerate(learner_s):
        if version % limits.publish_every == 0:
            pause_s = load_s + recompute_s[running].sum()
            new = np.arange(admitted, (version + lead + 1) * prompts)
            admitted += len(new)
            left = np.concatenate([left, latency[new]])
            order = left.argsort()
            running, left = np.concatenate([running, new])[order], left[order]
            deadlines = np.append(deadlines, np.full(len(new), version + limits.max_lag))[order]

        # Between two groups' ends, the pace is set by all the groups that end later.
        crowding = slots[running][::-1].cumsum()[::-1] / limits.max_running
        slowdown = np.maximum(crowding, 1) + cost_rate[running][::-1].cumsum()[::-1]
        marks = np.concatenate([[0.0], left])
        ends_s = pause_s + ((marks[1:] - marks[:-1]) * slowdown).cumsum()

        # The learner trains on groups as they come, and waits for those that are due.
        missing = max(prompts - ready, 0)
        after_s = np.arange(missing, 0, -1) * (step_s / prompts)
        close_s = (ends_s[:missing] + after_s).max(initial=step_s)
        if limits.overdue == "wait":
            close_s = max(close_s, ends_s[deadlines <= version].max(initial=0))

        done = int(ends_s.searchsorted(close_s, "right"))
        left = left[done:] - np.interp(close_s, np.concatenate([[pause_s], ends_s]), marks)
        running, deadlines = running[done:], deadlines[done:]
        ready, pause_s = ready + done - prompts, max(pause_s - close_s, 0.0)
        seconds.append(close_s)
    return seconds
