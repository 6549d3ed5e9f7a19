"""The groups in flight: the scheduler's decisions, joined with the tokens they are about."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.algo.filters import passes
from asyncrl.algo.load import load_advantage
from asyncrl.config import Config
from asyncrl.data.table import BadPrompt
from asyncrl.queue.prompts import Drawn
from asyncrl.scheduler import Lease, Limits, Scheduler
from asyncrl.store.state import QueueState
from asyncrl.trajectory import Group, Trajectory
from asyncrl.wire.messages import Begin, Chunk, Routes, Sampling, Scored, Task


@dataclass(frozen=True)
class Finished:
    """A group whose last response has been scored."""

    group: Group
    reason: str | None = None  # why it was set aside, if it was
    detail: str = ""


class Groups:
    def __init__(
        self, config: Config, state: QueueState, draw: Callable[[int], Drawn], trains: bool = True
    ) -> None:
        limits = Limits(
            steps=config.run.steps if trains else 0,
            prompts=config.batch.prompts,
            samples=config.batch.samples_per_prompt,
            max_lag=config.staleness.max_lag,
            max_running=config.rollout.max_running,
        )
        self.scheduler = Scheduler(limits, state.books)
        self.by_id = {group.id: group for group in state.groups}
        self.withdrawn: list[Finished] = []  # for their prompts; the caller empties this
        self.events: Counter[str] = Counter()  # and this
        self._draw = draw
        self._filter = config.filter
        self._advantage = load_advantage(config.algo.method.advantage)
        self._sampling = Sampling(config.rollout.max_new_tokens, config.rollout.temperature)

    def dispatch(self) -> list[tuple[str, Task]]:
        """New work, each with the replica that is to do it."""
        tasks = []
        for lease in self.scheduler.dispatch():
            if lease.id in self.scheduler.leases and lease.group not in self.by_id:
                self._add_group(lease.group)
            if group := self.by_id.get(lease.group):
                task = Task(
                    lease.id, group.prompt, self._trajectory(lease), self._sampling, group.id
                )
                tasks.append((lease.replica, task))
        return tasks

    def begin(self, begin: Begin) -> None:
        if lease := self.scheduler.leases.get(begin.lease):
            self.events["episodes/restarted"] += bool(self._trajectory(lease).tokens)
            self.by_id[lease.group].trajectories[lease.index] = Trajectory(prompt=begin.prompt)

    def add_chunk(self, chunk: Chunk) -> None:
        """A resend, or a chunk under a void lease, changes nothing."""
        lease = self.scheduler.leases.get(chunk.lease)
        if lease is None:
            return
        trajectory = self._trajectory(lease)
        if chunk.offset < len(trajectory.tokens) or trajectory.finish is not None:
            return
        too_old = chunk.version < self.scheduler.oldest_version_for(lease)
        if too_old or chunk.offset > len(trajectory.tokens):
            self.scheduler.revoke(lease.id)  # sample again from the tokens that we do have
            return
        chunk.add_to(trajectory)
        self.scheduler.tokens_sampled(lease.id, chunk.version)

    def add_routes(self, part: Routes) -> None:
        if lease := self.scheduler.leases.get(part.lease):
            trajectory = self._trajectory(lease)
            if part.offset <= len(trajectory.routes):
                trajectory.routes = trajectory.routes[: part.offset] + part.routes

    def add_score(self, scored: Scored) -> Finished | None:
        lease = self.scheduler.leases.get(scored.lease)
        if lease is None:
            return None
        trajectory = self._trajectory(lease)
        if trajectory.finish is None or scored.length != len(trajectory.tokens):
            self.scheduler.revoke(lease.id)  # its last chunk never came
            return None
        scored.add_to(trajectory)
        self.events["reward/retries"] += scored.retries
        self.events["reward/errors"] += scored.error is not None
        if self.scheduler.trajectory_done(lease.id):
            return self._finish(self.by_id[lease.group])
        return None

    def take_seats(self) -> list[Group]:
        return [self.by_id[group] for group in self.scheduler.take_seats()]

    def commit_step(self, skipped: bool) -> list[Group]:
        return [self.by_id.pop(group) for group in self.scheduler.commit_step(skipped)]

    def _add_group(self, number: int) -> None:
        limits = self.scheduler.limits
        epoch, drawn = self._draw(number)
        if isinstance(drawn, BadPrompt):
            self.scheduler.withdraw(number)
            group = Group(number, epoch, limits.max_lag, drawn.prompt, [])
            self.withdrawn.append(Finished(group, drawn.reason, drawn.detail))
        else:
            trajectories = [Trajectory() for _ in range(limits.samples)]
            self.by_id[number] = Group(number, epoch, limits.max_lag, drawn, trajectories)

    def _trajectory(self, lease: Lease) -> Trajectory:
        return self.by_id[lease.group].trajectories[lease.index]

    def _finish(self, group: Group) -> Finished:
        rewards = []
        for trajectory in group.trajectories:
            if not math.isfinite(sum(trajectory.logprobs)):
                detail = "The engine returned a log-probability that is not finite."
                return self._set_aside(group, "non_finite_logprob", detail)
            if trajectory.reward is None:
                reason = "env_error" if trajectory.finish == "error" else "reward_error"
                return self._set_aside(group, reason, trajectory.reward_error or "")
            if not math.isfinite(trajectory.reward):
                detail = f"The reward was {trajectory.reward}."
                return self._set_aside(group, "non_finite_reward", detail)
            rewards.append(trajectory.reward)
        name = self._filter.score
        if name is not None and any(name not in each.scores for each in group.trajectories):
            has = ", ".join(group.trajectories[0].scores) or "none"
            detail = f"The reward has no sub-score {name} for filter.score. It has: {has}."
            return self._set_aside(group, "reward_error", detail)
        judged = rewards if name is None else [each.scores[name] for each in group.trajectories]
        if not passes(judged, self._filter):
            self.events["filter/groups"] += 1
            return self._set_aside(group, "filtered", "")
        lengths = [int(trajectory.loss_mask.sum()) for trajectory in group.trajectories]
        advantages = self._advantage(rewards, lengths)
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
            trajectory.advantage = advantage
        self.scheduler.make_ready(group.id)
        return Finished(group)

    def _set_aside(self, group: Group, reason: str, detail: str) -> Finished:
        self.scheduler.set_aside(group.id)
        del self.by_id[group.id]
        return Finished(group, reason, detail)
