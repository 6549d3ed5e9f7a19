"""The groups in flight: the scheduler's decisions, joined with the tokens they are about."""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from asyncrl.algo.load import load_advantage
from asyncrl.config import Config
from asyncrl.config.live import LiveSettings
from asyncrl.queue.flaws import Flaw, first_flaw
from asyncrl.queue.prompts import Drawn
from asyncrl.queue.scheduler import Lease, Limits, Scheduler
from asyncrl.queue.state import QueueState
from asyncrl.queue.workload import GroupShape
from asyncrl.tasks.data.table import BadPrompt
from asyncrl.trajectory import Group, Trajectory
from asyncrl.wire.messages import Begin, Chunk, Sampling, Scored, StreamPart, Task


@dataclass(frozen=True)
class Finished:
    """A group that is ready, or was set aside."""

    group: Group
    reason: str | None = None  # why it was set aside, if it was
    detail: str = ""


class Groups:
    def __init__(
        self,
        config: Config,
        state: QueueState,
        draw: Callable[[int], Drawn],
        trains: bool = True,
        replayed: Sequence[GroupShape] = (),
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
        # The caller empties these three.
        self.withdrawn: list[Finished] = []  # or split: they ended before their last score
        self.void_leases: list[Lease] = []  # whose replicas should stop sampling
        self.events: Counter[str] = Counter()
        self._draw = draw
        self._replayed = replayed
        self._filter = config.filter
        self._rule = config.staleness.overdue
        self._advantage = load_advantage(config.algo.method.advantage)
        self._sampling = Sampling(config.rollout.max_new_tokens, config.rollout.temperature)
        self._handed_out: list[Group] = []  # for the open step
        self._overdue: set[int] = set()  # in the open step

    def retune(self, settings: LiveSettings) -> None:
        """Groups that were admitted keep their deadlines."""
        self.scheduler.limits = dataclasses.replace(self.scheduler.limits, max_lag=settings.max_lag)
        self._rule = settings.overdue

    def dispatch(self) -> list[tuple[str, Task]]:
        """New work, each with the replica that is to do it."""
        tasks = []
        for lease in self.scheduler.dispatch():
            if lease.id in self.scheduler.leases and lease.group not in self.by_id:
                self._add_group(lease.group)
            if group := self.by_id.get(lease.group):
                so_far, sampling = self._trajectory(lease), self._sampling
                if shape := self._shape_of(lease):
                    length = shape.lengths[lease.index]
                    sampling = replace(sampling, max_new_tokens=length, may_stop=False)
                deadline = self.scheduler.ticket_of(group.id).deadline
                task = Task(lease.id, group.prompt, so_far, sampling, group.id, deadline)
                tasks.append((lease.replica, task))
        return tasks

    def begin(self, begin: Begin) -> None:
        if lease := self.scheduler.leases.get(begin.lease):
            before = self._trajectory(lease)
            self.events["episodes/restarted"] += bool(before.tokens)
            afresh = Trajectory(prompt=begin.prompt, straggler=before.straggler)
            self.by_id[lease.group].trajectories[lease.index] = afresh

    def add_chunk(self, chunk: Chunk) -> None:
        """A resend, or a chunk under a void lease, changes nothing."""
        lease = self.scheduler.leases.get(chunk.lease)
        if lease is None:
            return
        trajectory = self._trajectory(lease)
        if chunk.offset < len(trajectory.tokens) or trajectory.finish is not None:
            return
        oldest_version = self.scheduler.oldest_version_for(lease)
        if chunk.version < oldest_version or chunk.offset > len(trajectory.tokens):
            self.scheduler.revoke(lease.id)  # sample again from the tokens that we do have
            return
        chunk.add_to(trajectory)
        if chunk.version > oldest_version:
            self.scheduler.tokens_sampled(lease.id, chunk.version)

    def add_stream_part(self, part: StreamPart) -> None:
        if lease := self.scheduler.leases.get(part.lease):
            part.add_to(self._trajectory(lease))

    def add_score(self, scored: Scored) -> Finished | None:
        lease = self.scheduler.leases.get(scored.lease)
        if lease is None:
            return None
        trajectory = self._trajectory(lease)
        if trajectory.finish is None or scored.length != len(trajectory.tokens):
            self.scheduler.revoke(lease.id)  # its last chunk never came
            return None
        scored.add_to(trajectory)
        if (shape := self._shape_of(lease)) and scored.reward is not None:
            # A response of a forced length is wrong, and all wrong would spare the learner a pass.
            # With roots, none of a group's rewards is their mean.
            trajectory.reward = shape.has_signal * math.sqrt(lease.index / len(shape.lengths))
        self.events["reward/retries"] += scored.retries
        self.events["reward/errors"] += scored.error is not None
        if self.scheduler.trajectory_done(lease.id):
            return self._finish(self.by_id[lease.group])
        if trajectory.straggler:
            self._finish_straggler(self.by_id[lease.group], lease.index)
        return None

    def take_seats(self) -> list[Group]:
        """More for the open step. A straggler comes as a group of its own, which takes no seat."""
        groups = [self._straggler(*place) for place in self.scheduler.take_stragglers()]
        seated = self.scheduler.take_seats()
        for number in self.scheduler.overdue():
            self._settle_overdue(self.by_id[number])
        for number in seated + self.scheduler.take_seats():
            groups.append(replace(self.by_id[number], trajectories=_punctual(self.by_id[number])))
        self._handed_out += groups
        return groups

    def commit_step(self, skipped: bool) -> list[Group]:
        self.scheduler.commit_step(skipped)
        live = self.scheduler.live_groups()
        self.by_id = {number: group for number, group in self.by_id.items() if number in live}
        self.events["overdue/groups"] += len(self._overdue)
        groups, self._handed_out, self._overdue = self._handed_out, [], set()
        return groups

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

    def _shape_of(self, lease: Lease) -> GroupShape | None:
        return self._replayed[lease.group % len(self._replayed)] if self._replayed else None

    def _settle_overdue(self, group: Group) -> None:
        self._overdue.add(group.id)
        if self._rule == "allow":
            self.scheduler.excuse(group.id)
            group.excused = True
        elif self._rule == "drop":
            self.events["overdue/tokens_wasted"] += sum(t.sampled for t in group.trajectories)
            self.withdrawn.append(self._set_aside(group, Flaw("overdue", "")))
        elif self._rule == "split" and self.scheduler.can_split(group.id):
            for index in self.scheduler.split(group.id):
                group.trajectories[index].straggler = True
            self.withdrawn.append(self._finish(group))

    def _finish(self, group: Group) -> Finished:
        responses = _punctual(group)
        if flaw := first_flaw(responses, self._filter):
            self.events["filter/groups"] += flaw.reason == "filtered"
            return self._set_aside(group, flaw)
        for response, advantage in zip(responses, self._advantages(responses), strict=True):
            response.advantage = advantage
        self.scheduler.make_ready(group.id)
        return Finished(group)

    def _finish_straggler(self, group: Group, index: int) -> None:
        straggler = group.trajectories[index]
        if first_flaw([straggler], self._filter):  # its group has had its fate already
            self.events["overdue/stragglers_lost"] += 1
        else:
            straggler.advantage = self._advantages([*_punctual(group), straggler])[-1]
            self.scheduler.make_straggler_ready(group.id, index)

    def _straggler(self, number: int, index: int) -> Group:
        group = self.by_id[number]
        straggler = group.trajectories[index]
        oldest_version = self.scheduler.books.step - 1 - group.max_lag
        straggler.too_old = bisect.bisect_left(straggler.versions, oldest_version)
        self.events["overdue/stragglers"] += 1
        self.events["overdue/tokens_wasted"] += straggler.sampled - int(straggler.loss_mask.sum())
        return replace(group, trajectories=[straggler])

    def _advantages(self, responses: list[Trajectory]) -> list[float]:
        rewards = [response.reward or 0.0 for response in responses]
        return self._advantage(rewards, [response.sampled for response in responses])

    def _set_aside(self, group: Group, flaw: Flaw) -> Finished:
        self.void_leases += self.scheduler.withdraw(group.id)
        del self.by_id[group.id]
        return Finished(group, *flaw)


def _punctual(group: Group) -> list[Trajectory]:
    return [response for response in group.trajectories if not response.straggler]
