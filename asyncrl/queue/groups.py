"""The groups in flight: the scheduler's decisions, joined with the tokens they are about."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.algo.advantages import grpo
from asyncrl.config import Config
from asyncrl.scheduler import Lease, Limits, Scheduler
from asyncrl.store.state import QueueState
from asyncrl.trajectory import Group, Prompt, Trajectory
from asyncrl.wire.messages import Chunk, Scored, Task


@dataclass(frozen=True)
class Finished:
    """A group whose last response has been scored."""

    group: Group
    reason: str | None = None  # why it was set aside, if it was
    detail: str = ""


class Groups:
    def __init__(
        self, config: Config, state: QueueState, draw: Callable[[int], tuple[int, Prompt]]
    ) -> None:
        limits = Limits(
            steps=config.run.steps,
            prompts=config.batch.prompts,
            samples=config.batch.samples_per_prompt,
            max_lag=config.staleness.max_lag,
            max_running=config.rollout.max_running,
        )
        self.scheduler = Scheduler(limits, state.books)
        self.by_id = {group.id: group for group in state.groups}
        self._draw = draw

    def dispatch(self) -> list[tuple[str, Task]]:
        """New work, each with the replica that is to do it."""
        tasks = []
        for lease in self.scheduler.dispatch():
            if lease.group not in self.by_id:
                self.by_id[lease.group] = self._new_group(lease.group)
            prompt = self.by_id[lease.group].prompt
            tasks.append((lease.replica, Task(lease.id, prompt, self._trajectory(lease))))
        return tasks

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
        trajectory.extend(chunk.tokens, chunk.logprobs, chunk.version)
        trajectory.finish = chunk.finish
        self.scheduler.tokens_sampled(lease.id, chunk.version)

    def add_score(self, scored: Scored) -> Finished | None:
        lease = self.scheduler.leases.get(scored.lease)
        if lease is None:
            return None
        trajectory = self._trajectory(lease)
        if trajectory.finish is None or scored.length != len(trajectory.tokens):
            self.scheduler.revoke(lease.id)  # its last chunk never came
            return None
        trajectory.reward, trajectory.reward_error = scored.reward, scored.error
        if self.scheduler.trajectory_done(lease.id):
            return self._finish(self.by_id[lease.group])
        return None

    def take_seats(self) -> list[Group]:
        return [self.by_id[group] for group in self.scheduler.take_seats()]

    def commit_step(self, skipped: bool) -> list[Group]:
        return [self.by_id.pop(group) for group in self.scheduler.commit_step(skipped)]

    def _new_group(self, number: int) -> Group:
        limits = self.scheduler.limits
        epoch, prompt = self._draw(number)
        trajectories = [Trajectory() for _ in range(limits.samples)]
        return Group(number, epoch, limits.max_lag, prompt, trajectories)

    def _trajectory(self, lease: Lease) -> Trajectory:
        return self.by_id[lease.group].trajectories[lease.index]

    def _finish(self, group: Group) -> Finished:
        rewards = []
        for trajectory in group.trajectories:
            if not math.isfinite(sum(trajectory.logprobs)):
                detail = "The engine returned a log-probability that is not finite."
                return self._set_aside(group, "non_finite_logprob", detail)
            if trajectory.reward is None:
                return self._set_aside(group, "reward_error", trajectory.reward_error or "")
            if not math.isfinite(trajectory.reward):
                detail = f"The reward was {trajectory.reward}."
                return self._set_aside(group, "non_finite_reward", detail)
            rewards.append(trajectory.reward)
        for trajectory, advantage in zip(group.trajectories, grpo(rewards), strict=True):
            trajectory.advantage = advantage
        self.scheduler.make_ready(group.id)
        return Finished(group)

    def _set_aside(self, group: Group, reason: str, detail: str) -> Finished:
        self.scheduler.set_aside(group.id)
        del self.by_id[group.id]
        return Finished(group, reason, detail)
