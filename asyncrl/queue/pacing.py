"""This module tells the lead's tuner what a live run does, and the scheduler what it decides."""

from collections import defaultdict
from typing import Any

from asyncrl.config import Config
from asyncrl.config.live import LiveSettings
from asyncrl.queue.groups import Finished
from asyncrl.queue.scheduler import Scheduler
from asyncrl.queue.scheduler.lead import LeadState, LeadTuner
from asyncrl.queue.scheduler.rounds import RoundRule
from asyncrl.queue.scheduler.what_if import GroupWork, ReplicaSetup
from asyncrl.wire.messages import GroupScored, Scored


class Pacing:
    """This class keeps the scheduler's lead up to date."""

    def __init__(self, config: Config, scheduler: Scheduler, state: LeadState) -> None:
        self.tuner = LeadTuner(
            config.batch.prompts, RoundRule.of(config.learner).full_tokens, state
        )
        self._scheduler = scheduler
        self._keeps_cache = config.weights.cache == "keep"
        unit = "responses" if config.algo.correction == "sequence" else "tokens"
        self._ess_metric = f"ratio/ess_{unit}"
        # This holds the time that each running group has spent in tools and rewards.
        self._outside_s: dict[int, float] = defaultdict(float)
        self._has_warned = False

    def apply(self, live: LiveSettings) -> None:
        self._scheduler.limits = self.tuner.apply(live.lead, self._scheduler.limits)

    def response_scored(self, scored: Scored | GroupScored) -> None:
        """Call this while the response still has its lease."""
        lease = self._scheduler.leases.get(scored.lease)
        if lease is not None and lease.group not in self._scheduler.state.stragglers:
            self._outside_s[lease.group] = max(self._outside_s[lease.group], scored.outside_s)

    def group_ended(self, finished: Finished) -> None:
        group = finished.group
        lengths = [response.sampled for response in (*group.trajectories, *finished.greedy)]
        outside_s, has_seat = self._outside_s.pop(group.id, 0.0), finished.reason is None
        work = GroupWork.of(len(group.prompt.tokens), lengths, outside_s, has_seat)
        self.tuner.group_ended(group.id, work)

    def step_ended(self, row: dict[str, Any], live: LiveSettings) -> list[str]:
        """Tune the lead by a step's metrics, and return what to tell the user."""
        limits, state = self._scheduler.limits, self.tuner.state
        fleet = ReplicaSetup(len(self._scheduler.replicas), self._keeps_cache)
        self.tuner.step_ended(live.lead, limits, fleet)
        self.tuner.judge_ess(row.get(self._ess_metric), row["lag/mean"] or 0, live.min_ess, limits)
        self.apply(live)
        if self._has_warned or (state.ess_at_lag_0 or 1) >= (live.min_ess or 0):
            return []
        self._has_warned = True
        return [
            f"warning: {self._ess_metric} is {state.ess_at_lag_0:.4g} at lag 0, which is under "
            f"staleness.min_ess={live.min_ess:g}. That mismatch between engine and learner is not "
            "staleness, and no lead mends it. The lead is lowered only for what lag adds to it."
        ]
