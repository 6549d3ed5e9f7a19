"""The groups in flight: the scheduler's decisions, joined with the tokens they are about."""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from asyncrl.algo.filters import load_own_filter
from asyncrl.algo.load import load_advantage
from asyncrl.algo.own_advantage import set_advantage
from asyncrl.config import Config
from asyncrl.config.live import LiveSettings
from asyncrl.config.task import FilterSettings
from asyncrl.errors import RunError
from asyncrl.queue.flaws import Flaw, first_flaw
from asyncrl.queue.scheduler import Lease, Limits, Scheduler
from asyncrl.queue.state import QueueState
from asyncrl.queue.workload import Workload
from asyncrl.records.metrics.scores import is_usable
from asyncrl.trajectory import Group, Trajectory
from asyncrl.wire.messages import (
    Begin,
    Branch,
    Chunk,
    EpisodeSummary,
    GroupScored,
    Scored,
    ScoreGroup,
    StreamPart,
    Task,
)


@dataclass(frozen=True)
class Finished:
    """A group that is ready, or was set aside."""

    group: Group
    reason: str | None = None  # why it was set aside, if it was
    detail: str = ""
    replica: str = ""  # the replica that sent the group's last score
    greedy: Sequence[Trajectory] = ()  # ReMax sampled this baseline beside the group's responses.


class Groups:
    """Holds every admitted group until it is trained or set aside."""

    def __init__(
        self, config: Config, live: LiveSettings, state: QueueState, workload: Workload
    ) -> None:
        limits = Limits(
            steps=config.run.steps if config.mode.trains else 0,
            prompts=config.batch.prompts,
            samples=config.sampled_per_prompt,
            max_lag=live.max_lag,
            max_running=config.rollout.max_running,
            overdue=live.overdue,
            publish_every=live.publish_every,
        )
        _reopen_failed_responses(state)
        self.scheduler = Scheduler(limits, state.scheduler)
        self.by_id = {group.id: group for group in state.groups}
        # The caller empties these four.
        self.ended_early: list[Finished] = []  # groups set aside or split before their last score
        self.void_leases: list[Lease] = []  # the replicas should stop sampling for these leases
        # Each entry is a replica, and the group that it is to score.
        self.to_score: list[tuple[str, ScoreGroup]] = []
        self.events: Counter[str] = Counter()
        self.fatal_error: str | None = None  # The user's own advantage, filter or sampler failed.
        self._workload = workload
        self._filter, self._scores_groups = (
            config.filter,
            [x.reward.scores_groups for x in config.tasks()],
        )
        self._own_filter = load_own_filter(config.filter)
        self._advantage = load_advantage(config.algo.method.advantage)
        self._group_size = config.batch.samples_per_prompt  # ReMax samples one response more.
        self.handed_out: list[Group] = []  # the groups that the open step has been given
        self._overdue: set[int] = set()  # the groups that were overdue in the open step
        # These groups may have ended in the open step, which can have begun before a checkpoint.
        self._lost_a_straggler = set(self.scheduler.ended_among(set(self.by_id)))

    def retune(self, live: LiveSettings) -> None:
        """Apply a new bound and overdue rule. Groups that were admitted keep their deadlines."""
        self.scheduler.limits = dataclasses.replace(
            self.scheduler.limits,
            max_lag=live.max_lag,
            overdue=live.overdue,
            publish_every=live.publish_every,
        )

    def dispatch(self) -> list[tuple[str, Task]]:
        """Return new tasks, each with the replica that is to do it."""
        tasks = []
        for lease in self.scheduler.dispatch():
            if lease.id in self.scheduler.leases and lease.group not in self.by_id:
                try:
                    self._add_group(lease.group)
                except RunError as error:
                    self.fatal_error = self.fatal_error or str(error)
                    self.scheduler.withdraw_from(lease.group)  # These groups have no prompts.
                    break
            if group := self.by_id.get(lease.group):
                so_far = self._trajectory(lease)
                sampling = self._workload.sampling_for(lease.group, lease.index)
                if lease.index >= self._group_size:
                    sampling = replace(sampling, temperature=0.0)
                deadline = self.scheduler.admission_of(group.id).deadline
                task = Task(lease.id, group.prompt, so_far, sampling, group.id, deadline)
                tasks.append((lease.replica, task))
        return tasks

    def begin(self, begin: Begin) -> None:
        """Start an episode, or start it over without the tokens that it had."""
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
        trajectory = sequence = self._trajectory(lease)
        newest_version = oldest_version = self.scheduler.oldest_version_for(lease)
        if trajectory.further:  # Sequences run side by side, so each has its own order of versions.
            sequence = trajectory.sequences[chunk.sequence]
            oldest_version = max([self._admitted_at(lease.group), *sequence.versions[-1:]])
        if chunk.offset < len(sequence.tokens) or trajectory.finish is not None:
            return
        if chunk.version < oldest_version or chunk.offset > len(sequence.tokens):
            self.scheduler.revoke(lease.id)  # sample again from the tokens that we do have
            self.void_leases.append(lease)
            return
        chunk.add_to(trajectory)
        if chunk.version > newest_version:
            self.scheduler.tokens_sampled(lease.id, chunk.version)

    def add_part(self, part: Branch | EpisodeSummary | StreamPart) -> None:
        if lease := self.scheduler.leases.get(part.lease):
            place = part.response if isinstance(part, StreamPart) else None
            part.add_to(
                self.by_id[lease.group].trajectories[lease.index if place is None else place]
            )

    def add_score(self, scored: Scored) -> Finished | None:
        """Record a reward. If it was the group's last, return what became of the group."""
        lease = self.scheduler.leases.get(scored.lease)
        if lease is None:
            return None
        trajectory = self._trajectory(lease)
        if trajectory.finish is None or scored.length != len(trajectory.tokens):
            self.scheduler.revoke(lease.id)  # the response's last chunk never came
            return None
        scored.add_to(trajectory)
        if scored.reward is not None:
            trajectory.reward = self._workload.reward_for(lease.group, lease.index, scored.reward)
        self.events["reward/retries"] += scored.retries
        self.events["reward/errors"] += scored.error is not None
        group = self.by_id[lease.group]
        is_last = len(self.scheduler.admission_of(group.id).unfinished) == 1
        scores_groups = self._scores_groups[group.prompt.source_number]
        if scores_groups and is_last and not any(x.reward_error for x in group.trajectories):
            limit = self._workload.sampling_for(group.id, lease.index).max_new_tokens
            request = ScoreGroup.of(lease.id, group.prompt, group.trajectories, limit)
            self.to_score.append((lease.replica, request))
            return None
        return self._end_lease(lease)

    def add_group_score(self, scored: GroupScored) -> Finished | None:
        """Record the rewards of a whole group, and return what became of it."""
        lease = self.scheduler.leases.get(scored.lease)
        if lease is None:
            return None
        trajectories = self.by_id[lease.group].trajectories
        scored.add_to(trajectories)
        for index, trajectory in enumerate(trajectories):
            if trajectory.reward is not None:
                trajectory.reward = self._workload.reward_for(lease.group, index, trajectory.reward)
        self.events["reward/retries"] += scored.retries
        self.events["reward/errors"] += scored.error is not None
        return self._end_lease(lease)

    def hand_out(self) -> list[Group]:
        """Return more groups for the open step. A straggler comes as a group of its own."""
        decided = self.scheduler.hand_out(self._split)
        self._overdue.update(decided.overdue)
        self.void_leases += decided.void_leases
        for number in decided.excused:
            self.by_id[number].excused = True
        for group in map(self.by_id.pop, decided.dropped):
            self.events["overdue/tokens_wasted"] += sum(t.sampled for t in group.trajectories)
            self.ended_early.append(Finished(group, "overdue"))
        groups = [self._straggler(*response) for response in decided.stragglers]
        for number in decided.seated:
            groups.append(replace(self.by_id[number], trajectories=_punctual(self.by_id[number])))
        self.handed_out += groups
        return groups

    def commit_step(self, skipped: bool) -> list[Group]:
        """Close the open step, and return all that was handed out for it."""
        self.scheduler.commit_step(skipped)
        candidates = {group.id for group in self.handed_out} | self._lost_a_straggler
        for number in self.scheduler.ended_among(candidates):
            self.by_id.pop(number, None)
        self._lost_a_straggler.clear()
        self.events["overdue/groups"] += len(self._overdue)
        groups, self.handed_out, self._overdue = self.handed_out, [], set()
        return groups

    def _add_group(self, number: int) -> None:
        limits = self.scheduler.limits
        epoch, prompt, flaw, _ = self._workload.draw(number)
        group = Group(number, epoch, limits.max_lag, prompt, [])
        if flaw is None:
            group.trajectories = [Trajectory() for _ in range(limits.samples)]
            self.by_id[number] = group
        else:
            self.scheduler.set_aside(number)  # the group's leases were never sent
            self.ended_early.append(Finished(group, *flaw))

    def _end_lease(self, lease: Lease) -> Finished | None:
        trajectory = self._trajectory(lease)
        if self.scheduler.trajectory_done(lease.id):
            finished = self._conclude(self.by_id[lease.group])
            if finished.reason is None:
                self.scheduler.make_ready(lease.group)
            else:
                self.scheduler.set_aside(lease.group)
            return dataclasses.replace(finished, replica=lease.replica)
        if trajectory.straggler:
            self._finish_straggler(self.by_id[lease.group], lease.index)
        return None

    def _trajectory(self, lease: Lease) -> Trajectory:
        return self.by_id[lease.group].trajectories[lease.index]

    def _admitted_at(self, number: int) -> int:
        return self.scheduler.admission_of(number).deadline - self.by_id[number].max_lag - 1

    def _split(self, number: int, stragglers: list[int]) -> bool:
        group = self.by_id[number]
        for index in stragglers:
            group.trajectories[index].straggler = True
        self.ended_early.append(finished := self._conclude(group))
        return finished.reason is None

    def _conclude(self, group: Group) -> Finished:
        """Give the group's responses their advantages, or forget the group if it has a flaw."""
        greedy = group.trajectories[self._group_size :]  # It is a baseline, and is not trained on.
        del group.trajectories[self._group_size :]
        responses = _punctual(group)
        flaw = first_flaw(responses + greedy, FilterSettings()) if greedy else None
        flaw = flaw or first_flaw(responses, self._filter) or self._ask_own_filter(group)
        if flaw := flaw or self._set_advantages(responses + greedy):
            self.events["filter/groups"] += flaw.reason == "filtered"
            return Finished(self.by_id.pop(group.id), *flaw, greedy=greedy)
        return Finished(group, greedy=greedy)

    def _ask_own_filter(self, group: Group) -> Flaw | None:
        try:
            return None if self._own_filter(group) else Flaw("filtered", "")
        except RunError as error:
            self.fatal_error = self.fatal_error or str(error)
            return Flaw("filter_error", str(error))

    def _finish_straggler(self, group: Group, index: int) -> None:
        straggler = group.trajectories[index]
        if first_flaw([straggler], self._filter) or self._set_advantages(
            [straggler], beside=_punctual(group)
        ):
            self.events["overdue/stragglers_lost"] += 1  # the group's fate is already recorded
            self._lost_a_straggler.add(group.id)
        else:
            self.scheduler.make_straggler_ready(group.id, index)

    def _straggler(self, number: int, index: int) -> Group:
        group = self.by_id[number]
        straggler = group.trajectories[index]
        oldest_version = self.scheduler.state.step - 1 - group.max_lag
        for sequence in straggler.sequences:
            sequence.too_old = bisect.bisect_left(sequence.versions, oldest_version)
        self.events["overdue/stragglers"] += 1
        self.events["overdue/tokens_wasted"] += straggler.sampled - straggler.trained
        return replace(group, trajectories=[straggler])

    def _set_advantages(
        self, responses: list[Trajectory], beside: Sequence[Trajectory] = ()
    ) -> Flaw | None:
        """An error is returned and not raised, so that the run can save before it ends."""
        try:
            advantages = self._advantage([*beside, *responses])
        except RunError as error:
            self.fatal_error = self.fatal_error or str(error)
            return Flaw("advantage_error", str(error))
        for response, advantage in zip(responses, advantages[len(beside) :], strict=True):
            set_advantage(response, advantage)
            response.chat = ""
        return None


def _reopen_failed_responses(state: QueueState) -> None:
    """Have a checkpoint's failed responses scored again, since their cause may have been mended."""
    for group in state.groups:
        admission = state.scheduler.admissions.get(group.id)
        if admission is None or not admission.unfinished:
            continue
        for index, response in enumerate(group.trajectories):
            if index not in admission.unfinished and not is_usable(response.reward):
                admitted_at = admission.deadline - group.max_lag - 1
                versions = [x.versions[-1] for x in response.sequences if x.versions]
                admission.unfinished[index] = max(versions, default=admitted_at)


def _punctual(group: Group) -> list[Trajectory]:
    return [response for response in group.trajectories if not response.straggler]
