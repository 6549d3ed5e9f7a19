"""The lead is how many steps of groups are admitted ahead. The queue and the planner set it here.

`auto` is the least lead that costs no throughput. `min_ess` puts a ceiling on any lead. Neither
can stall a run, because the scheduler keeps every lead between `publish_every` - 1 and `max_lag`.
"""

import math
import statistics
from collections import deque
from dataclasses import replace

from msgspec import Struct

from asyncrl.config.staleness import Lead
from asyncrl.queue.scheduler.measured import REMEMBERED_STEPS, RecentSpans
from asyncrl.queue.scheduler.state import Limits
from asyncrl.queue.scheduler.what_if import GroupWork, ReplicaSetup, least_sufficient_lead

FIRST_EXTRA_LEAD = 3  # `auto` starts this far above publish_every, until it has measurements
EARLY_CHOICES = (2, 4, 8, 12)  # `auto` chooses after these steps, and then at regular intervals
STEPS_BETWEEN_CHOICES = 8
ESS_STEPS = 3  # the median of this many steps is judged, so that one odd token changes nothing


class LeadState(Struct):
    """This record holds all of the tuner that outlives a restart."""

    sufficient: int | None = None  # the lead that `auto` has chosen
    ceiling: int | None = None  # the highest lead that `min_ess` allows
    ceiling_holds: int = 0  # steps until the ceiling's last change shows in the trained tokens
    ess_at_lag_0: float | None = None


class LeadTuner:
    """The tuner hears of spans, finished groups and steps, and says what the lead should be."""

    def __init__(self, prompts: int, round_tokens: int, state: LeadState | None = None) -> None:
        self.state = state or LeadState()
        self.spans = RecentSpans(round_tokens)
        self._groups: deque[tuple[int, GroupWork]] = deque(maxlen=REMEMBERED_STEPS * prompts)
        self._shares: deque[float] = deque(maxlen=ESS_STEPS)
        self._steps = 0

    def apply(self, wanted: Lead, limits: Limits) -> Limits:
        """Return the limits with the lead to use now, given the setting `staleness.lead`."""
        state, every = self.state, limits.publish_every
        if wanted == "auto":
            wanted = max(state.sufficient or every + FIRST_EXTRA_LEAD, every)
        return replace(limits, lead=wanted if state.ceiling is None else min(wanted, state.ceiling))

    def group_ended(self, number: int, work: GroupWork) -> None:
        self._groups.append((number, work))

    def step_ended(self, wanted: Lead, limits: Limits, fleet: ReplicaSetup) -> None:
        """Choose `auto`'s lead anew every few steps."""
        self.spans.close_step()
        self._steps += 1
        is_due = self._steps in EARLY_CHOICES or self._steps % STEPS_BETWEEN_CHOICES == 0
        has_choice = wanted == "auto" and limits.max_lag > limits.publish_every
        if is_due and has_choice and fleet.replicas:
            groups = [work for _, work in sorted(self._groups)]
            pace = self.spans.pace(limits.publish_every)
            if pace and any(work.has_seat for work in groups):
                self._move_to(least_sufficient_lead(limits, fleet, pace, groups))

    def _move_to(self, lead: int) -> None:
        """Move in small strides once the run has settled, since one slow group sways a choice."""
        before = self.state.sufficient
        if before is not None and self._steps > EARLY_CHOICES[-1]:
            stride = max(before // 4, 1)
            lead = min(max(lead, before - stride), before + stride)
        self.state.sufficient = lead

    def judge_ess(
        self, ess: float | None, mean_lag: float, min_ess: float | None, limits: Limits
    ) -> None:
        """Halve the ceiling while staleness takes the ESS under `min_ess`, and raise it after.

        Rounding and staleness are independent, so the shares of the sample that each leaves
        multiply. Dividing by the ESS at lag 0 therefore leaves that of staleness alone.
        """
        state = self.state
        state.ceiling_holds = max(state.ceiling_holds - 1, 0)
        if ess and mean_lag == 0:
            state.ess_at_lag_0 = (ess + (state.ess_at_lag_0 or ess)) / 2
        if min_ess is None:
            state.ceiling, state.ceiling_holds = None, 0
        if min_ess is None or not ess:
            return
        self._shares.append(ess / (state.ess_at_lag_0 or 1.0) if mean_lag else 1.0)
        if state.ceiling_holds:
            return
        lead = limits.lead_in_force
        if statistics.median(self._shares) < min_ess:
            state.ceiling = limits.within(min(lead, math.ceil(mean_lag)) // 2)
        elif state.ceiling is not None:
            raised = state.ceiling + max(state.ceiling // 4, 1)
            state.ceiling = raised if raised < limits.max_lag else None
        else:
            return
        state.ceiling_holds = lead + ESS_STEPS
