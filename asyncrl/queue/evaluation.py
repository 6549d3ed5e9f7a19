"""Greedy evaluation, one version at a time, on one replica that stays at that version."""

import math
import statistics
from collections import deque
from typing import Any

from asyncrl.data.table import PromptTable
from asyncrl.scheduler import Scheduler
from asyncrl.trajectory import Trajectory
from asyncrl.wire.messages import Scored, Task


class Evaluator:
    def __init__(self, prompts: PromptTable, replica: str, scheduler: Scheduler) -> None:
        self.replica = replica
        self.pending: deque[int] = deque()  # versions; the first is being evaluated
        self._prompts = prompts
        self._scheduler = scheduler
        self._todo = deque(range(len(prompts)))
        self._running: dict[int, int] = {}  # row by lease
        self._scores: list[Scored] = []
        self._last_lease = 0  # counts down, so that no lease here is one of the scheduler's

    def dispatch(self) -> list[tuple[str, Task]]:
        """Fill the room that training leaves on the replica."""
        replica = self._scheduler.replicas.get(self.replica)
        if not self.pending or replica is None or replica.version != self.pending[0]:
            return []
        tasks = []
        while self._todo and self._scheduler.room(self.replica) > 0:
            self._last_lease -= 1
            row = self._running[self._last_lease] = self._todo.popleft()
            replica.reserved += 1
            task = Task(self._last_lease, self._prompts[row], Trajectory(), greedy=True)
            tasks.append((self.replica, task))
        return tasks

    def holds(self, lease: int) -> bool:
        return lease in self._running

    def add_score(self, scored: Scored) -> dict[str, Any] | None:
        """The row for evals.jsonl, if this was the version's last score."""
        del self._running[scored.lease]
        self._scheduler.replicas[self.replica].reserved -= 1
        self._scores.append(scored)
        if len(self._scores) < len(self._prompts):
            return None
        scores, self._scores = self._scores, []
        self._todo.extend(range(len(self._prompts)))
        rewards = [s.reward for s in scores if s.reward is not None and math.isfinite(s.reward)]
        return {
            "version": self.pending.popleft(),
            "set": self._prompts.source,
            "reward/mean": statistics.fmean(rewards) if rewards else None,
            "prompts": len(scores),
            "reward/errors": len(scores) - len(rewards),
            "tokens/response": statistics.fmean(score.length for score in scores),
        }

    def replica_lost(self, name: str) -> None:
        if name == self.replica:
            self._todo.extend(self._running.values())
            self._running.clear()
