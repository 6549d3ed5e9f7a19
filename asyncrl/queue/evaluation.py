"""Evaluation, one version at a time, on one replica that stays at that version."""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from asyncrl.config import Config
from asyncrl.queue.scheduler import Scheduler
from asyncrl.queue.teacher_kl import teacher_kl
from asyncrl.records.metrics.scores import eval_metrics
from asyncrl.tasks.rewards.terms import win_rate_score
from asyncrl.trajectory import Prompt, Trajectory
from asyncrl.wire.messages import (
    Begin,
    Branch,
    Chunk,
    EpisodeSummary,
    GroupScored,
    Sampling,
    Scored,
    ScoreGroup,
    StreamPart,
    Task,
)

EvalSample = tuple[int, int, int]  # the set, the place in it, and which of that prompt's samples


class PromptSet(Protocol):
    """The prompts of one evaluation set, which need not all be in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, place: int, /) -> Prompt: ...


@dataclass(frozen=True)
class Evaluated:
    """The result of one version's evaluation."""

    version: int
    rows: list[dict[str, Any]]  # for evals.jsonl, one for each set
    responses: list[tuple[Prompt, Trajectory]]


class Evaluator:
    """The evaluator gives out the prompts of the oldest pending version, and scores it."""

    def __init__(self, config: Config, tables: Sequence[PromptSet], scheduler: Scheduler) -> None:
        self.replica = ""
        self.pending: deque[int] = deque()  # the versions to evaluate; the first is under way
        self.to_score: list[tuple[str, ScoreGroup]] = []  # the caller empties this
        self._config, self._tables, self._scheduler = config, tables, scheduler
        # The samples of a prompt follow each other, and share one copy of its row.
        self._prompt_at = functools.lru_cache(1)(lambda number, place: tables[number][place])
        self._sets = config.data.eval_sets(config.eval)
        self._rewards = [task.reward for task in config.tasks() if task.is_held_out]
        self._todo = self._all_samples()
        self._running: dict[int, tuple[EvalSample, Task]] = {}  # by lease
        self._done: dict[EvalSample, Task] = {}

    def dispatch(self) -> list[tuple[str, Task]]:
        """Fill the room that training leaves on the replica."""
        replica = self._scheduler.replicas.get(self.replica)
        if not self.pending or replica is None or replica.version != self.pending[0]:
            return []
        tasks = []
        while self._todo and self._scheduler.room(self.replica) > 0:
            lease = self._scheduler.reserve_slot(self.replica)
            sample = self._todo.popleft()
            prompt, sampling = self._prompt_at(*sample[:2]), self._sampling(sample)
            task = Task(lease, prompt, Trajectory(), sampling, None, self.pending[0])
            self._running[task.lease] = sample, task
            tasks.append((self.replica, task))
        return tasks

    def move_to(self, replica: str) -> None:
        """Evaluate on that replica from now on, unless an evaluation is under way."""
        is_lost = self.replica not in self._scheduler.replicas
        if is_lost or not (self._running or self._done):
            self.replica = replica

    def holds(self, lease: int) -> bool:
        return lease in self._running

    def hear(
        self, message: Begin | Branch | EpisodeSummary | Chunk | StreamPart | Scored | GroupScored
    ) -> Evaluated | None:
        """Take in a replica's message, and return the result if it was the version's last score."""
        sample, task = self._running[message.lease]
        if isinstance(message, Begin):
            task.so_far = Trajectory(prompt=message.prompt)
        elif isinstance(message, Branch | EpisodeSummary | Chunk | StreamPart):
            message.add_to(task.so_far)
        elif isinstance(message, GroupScored):
            message.add_to(self._whole_group(sample, task))
            self._done[sample] = self._release(task)
        else:
            message.add_to(task.so_far)
            if any(set(each.versions) - {self.pending[0]} for each in task.so_far.sequences):
                self._release(task)  # the replica was fetching a newer version when it was chosen
                self._todo.append(sample)
            elif self._rewards[sample[0]].scores_groups and (
                group := self._whole_group(sample, task)
            ):
                request = ScoreGroup.of(
                    task.lease, task.prompt, group, task.sampling.max_new_tokens
                )
                self.to_score.append((self.replica, request))
            else:
                self._done[sample] = self._release(task)
        return None if self._todo or self._running else self._conclude()

    def replica_lost(self, name: str) -> None:
        if name == self.replica:
            self._todo.extend(sample for sample, _ in self._running.values())
            self._running.clear()

    def _release(self, task: Task) -> Task:
        del self._running[task.lease]
        self._scheduler.free_slot(self.replica)
        return task

    def _whole_group(self, last: EvalSample, task: Task) -> list[Trajectory]:
        """Return a prompt's responses that can be scored, or none while others still run."""
        samples = [(*last[:2], index) for index in range(self._sets[last[0]].samples or 1)]
        tasks = [task if sample == last else self._done.get(sample) for sample in samples]
        if None in tasks:
            return []
        return [each.so_far for each in tasks if each and each.so_far.reward_error is None]

    def _all_samples(self) -> deque[EvalSample]:
        return deque(
            (number, place, index)
            for number, table in enumerate(self._tables)
            for place in range(len(table))
            for index in range(self._sets[number].samples or 1)
        )

    def _sampling(self, sample: EvalSample) -> Sampling:
        chosen = self._sets[sample[0]]
        length = chosen.max_new_tokens or self._config.rollout.max_new_tokens
        seed = hash((self._config.run.seed, *sample)) % 2**63 if chosen.temperature else None
        return Sampling(length, chosen.temperature or 0.0, chosen.top_p or 1.0, seed=seed)

    def _conclude(self) -> Evaluated:
        version, done = self.pending.popleft(), sorted(self._done.items())
        self._todo, self._done = self._all_samples(), {}
        rows = []
        for number, chosen in enumerate(self._sets):
            responses = [task.so_far for sample, task in done if sample[0] == number]
            figures = eval_metrics(responses, chosen.samples or 1, self._config.eval.pass_score)
            if name := win_rate_score(self._rewards[number]):
                figures["win_rate"] = figures.get(f"scores/{name}")
            figures |= teacher_kl(responses)
            rows.append({"version": version, "set": chosen.label} | figures)
        return Evaluated(version, rows, [(task.prompt, task.so_far) for _, task in done])
