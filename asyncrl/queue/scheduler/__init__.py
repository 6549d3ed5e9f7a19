"""The scheduler decides who samples what, and which groups each step trains on.

It is a pure state machine: events go in, and decisions come out. A group goes

    running -> ready -> seated -> trained
       `-> set aside                `-> skipped with its step

Steps count from 1, and version v is the weights after v steps. A group admitted at version v is
due in step v + max_lag + 1, and none of its tokens is older than v. So the staleness bound holds
as long as every group is seated by its deadline, and the rule in `_take_seats` sees to that.
The lead only admits groups later than the bound would allow, so it may change at any moment.

A group is overdue if it is due in the open step and still runs, while ready groups could fill that
step. `hand_out` has the four rules for that case. The queue and the planner both call it.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable

from asyncrl.queue.scheduler.state import (
    Admission,
    HandOut,
    Lease,
    Limits,
    Replica,
    ResponseId,
    SchedulerState,
)

__all__ = ["Lease", "Limits", "Scheduler", "SchedulerState"]


class Scheduler:
    """The scheduler admits groups, leases their responses to replicas, and seats them in steps."""

    def __init__(self, limits: Limits, state: SchedulerState | None = None) -> None:
        self.limits = limits  # may be replaced at any time
        self.state = state or SchedulerState()
        self.replicas: dict[str, Replica] = {}
        self.draining: set[str] = set()  # replicas that finish what they have, and get no more
        self.leases: dict[int, Lease] = {}
        self.at_work: dict[str, None] = {}  # the replicas with a lease, the longest at work first
        self.seated: list[int] = []
        self.joined: list[ResponseId] = []  # the open step's stragglers, the first of state.joining
        self._lease_ids = itertools.count()
        self._newest_version = 0
        self._leased: dict[ResponseId, Lease] = {}
        # By the oldest version that may continue them, heaps of deadline, group and index.
        self._unleased: dict[int, list[tuple[int, int, int]]] = {}
        self._ready: list[tuple[int, int]] = []  # a heap of deadline and group
        self._ready_late: deque[int] = deque()  # ready groups that may miss their deadline
        self._due: dict[int, set[int]] = defaultdict(set)  # groups without a seat, by deadline
        for group, admission in [*self.state.admissions.items(), *self.state.stragglers.items()]:
            for index in admission.unfinished:
                self._wait_for_lease(group, index)
        for group, admission in self.state.admissions.items():
            if not admission.excused:
                self._due[admission.deadline].add(group)
            if not admission.unfinished:
                self.make_ready(group)

    # Events

    def replica_serves(self, name: str, version: int) -> None:
        if name not in self.replicas:
            self.replicas[name] = Replica(version)
        self.replicas[name].version = version
        self._newest_version = max(self._newest_version, version)

    def replica_lost(self, name: str) -> None:
        if name in self.replicas:
            for lease_id in list(self.replicas[name].leases):
                self.revoke(lease_id)
            del self.replicas[name]

    def revoke(self, lease_id: int) -> None:
        """The trajectory goes back to be leased again, with the tokens that it has."""
        lease = self._release(lease_id)
        self._wait_for_lease(lease.group, lease.index)

    def tokens_sampled(self, lease_id: int, version: int) -> None:
        lease = self.leases[lease_id]
        unfinished = self.admission_of(lease.group).unfinished
        unfinished[lease.index] = max(unfinished[lease.index], version)

    def trajectory_done(self, lease_id: int) -> bool:
        """Say whether it was its group's last. `make_ready` or `set_aside` must then follow."""
        lease = self._release(lease_id)
        unfinished = self.admission_of(lease.group).unfinished
        del unfinished[lease.index]
        if lease.group not in self.state.stragglers:
            return not unfinished
        if not unfinished:
            del self.state.stragglers[lease.group]
        return False

    def make_ready(self, group: int) -> None:
        admission = self.state.admissions[group]
        if admission.excused:
            self._ready_late.append(group)
        else:
            heapq.heappush(self._ready, (admission.deadline, group))

    def make_straggler_ready(self, group: int, index: int) -> None:
        self.state.joining.append((group, index))

    def set_aside(self, group: int) -> list[Lease]:
        """Take a group's seat back, finished or not, and return its leases, which are now void."""
        responses = [(group, index) for index in self.admission_of(group).unfinished]
        void = [self._release(self._leased[x].id) for x in responses if x in self._leased]
        self.state.stragglers.pop(group, None)
        self._no_longer_due(group)
        del self.state.admissions[group]
        self.state.set_aside += 1
        return void

    def withdraw_from(self, first: int) -> None:
        """Undo the admission of this group and of all later ones. No `dispatch` may follow."""
        for group in range(first, self.state.admitted):
            self.set_aside(group)
            self.state.set_aside -= 1
        self.state.admitted = first

    def reserve_slot(self, name: str) -> int:
        """Give an evaluation one slot of a replica, and return a lease id that no other has."""
        self.replicas[name].reserved += 1
        return next(self._lease_ids)

    def free_slot(self, name: str) -> None:
        self.replicas[name].reserved -= 1

    def commit_step(self, skipped: bool = False) -> list[int]:
        """Close the open step, and return the groups that had its seats."""
        assert self.free_seats == 0
        groups, self.seated = self.seated, []
        for group in groups:
            del self.state.admissions[group]
        del self.state.joining[: len(self.joined)]
        self.joined = []
        if skipped:
            self.state.skipped += len(groups)
        else:
            self.state.trained += len(groups)
        self.state.step += 1
        return groups

    # Decisions

    def dispatch(self) -> list[Lease]:
        """Lease out what can run now: interrupted trajectories first, then new groups."""
        leases = self._lease_interrupted()
        while (name := self._replica_for_new_group()) is not None:
            group = self._admit(self.replicas[name].version)
            room = self.room(name)
            for index in range(self.limits.samples):
                if index < room:
                    leases.append(self._lease(group, index, name))
                else:
                    self._wait_for_lease(group, index)
        return leases

    def admit_finished(self) -> int | None:
        """Admit a group that needs no sampling, if the open step or the next has a seat for it.

        `make_ready` or `set_aside` must follow.
        """
        if (step := self._step_of_next_group()) > min(self.limits.steps, self.state.step + 1):
            return None
        return self._enter(Admission(step, {}))

    def hand_out(self, on_split: Callable[[int, list[int]], bool]) -> HandOut:
        """Fill the open step as far as possible, and apply the overdue rule if it is held up.

        `on_split` gets a group that was split and the indices of its stragglers. It says whether
        the other responses can be trained on. If they cannot, the whole group is set aside.
        """
        stragglers = self.state.joining[len(self.joined) :] if self.free_seats else []
        self.joined += stragglers
        decided = HandOut(stragglers, self._take_seats(), self._overdue())
        for group in decided.overdue:
            if self.limits.overdue == "allow":
                # Once it is ready, it takes the first seat that no deadline needs.
                self._no_longer_due(group)
                self.state.admissions[group].excused = True
                decided.excused.append(group)
            elif self.limits.overdue == "drop":
                decided.void_leases += self.set_aside(group)
                decided.dropped.append(group)
            elif self.limits.overdue == "split" and self._can_split(group):
                late = self.state.stragglers[group] = self.state.admissions[group]
                self.state.admissions[group] = Admission(late.deadline, {})
                if on_split(group, list(late.unfinished)):
                    self.make_ready(group)
                else:
                    decided.void_leases += self.set_aside(group)
        decided.seated += self._take_seats()
        return decided

    # Questions

    @property
    def free_seats(self) -> int:
        return self.limits.prompts - len(self.seated)

    def room(self, name: str) -> int:
        return self.limits.max_running - self.replicas[name].load

    def admission_of(self, group: int) -> Admission:
        return self.state.stragglers.get(group) or self.state.admissions[group]

    def oldest_version_for(self, lease: Lease) -> int:
        return self.admission_of(lease.group).unfinished[lease.index]

    def ended_among(self, groups: set[int]) -> list[int]:
        """Return those of the groups of which no part is still to be trained."""
        state = self.state
        not_joining = groups - {group for group, _ in state.joining}
        return [x for x in not_joining if x not in state.admissions and x not in state.stragglers]

    def counts(self) -> dict[str, int]:
        """Count the groups. At every moment, admitted = running + ready + trained + set_aside."""
        ready = len(self._ready) + len(self._ready_late) + len(self.seated)
        return {
            "admitted": self.state.admitted,
            "running": len(self.state.admissions) - ready,
            "ready": ready,
            "trained": self.state.trained,
            "set_aside": self.state.set_aside + self.state.skipped,
        }

    def _take_seats(self) -> list[int]:
        """Seat ready groups in the open step, earliest deadline first."""
        groups = []
        while self.free_seats > 0:
            if self._ready_late and self._can_spare_seat(math.inf):
                group = self._ready_late.popleft()
            elif self._ready and self._can_spare_seat(self._ready[0][0]):
                _, group = heapq.heappop(self._ready)
            else:
                break
            self._no_longer_due(group)
            self.seated.append(group)
            groups.append(group)
        return groups

    def _overdue(self) -> list[int]:
        if not 0 < self.free_seats <= len(self._ready) + len(self._ready_late):
            return []
        due = self._due.get(self.state.step, ())
        return sorted(group for group in due if self.state.admissions[group].unfinished)

    def _can_split(self, group: int) -> bool:
        finished = self.limits.samples - len(self.state.admissions[group].unfinished)
        return finished >= max(2, self.limits.samples / 2)

    def _can_spare_seat(self, deadline: float) -> bool:
        """Would the groups that are due before `deadline` still fit with one seat less?"""
        due = 0
        for earlier in sorted(self._due):
            if earlier >= deadline:
                break
            due += len(self._due[earlier])
            seats = self.free_seats + (earlier - self.state.step) * self.limits.prompts
            if due >= seats:
                return False
        return True

    def _no_longer_due(self, group: int) -> None:
        deadline = self.state.admissions[group].deadline
        self._due[deadline].discard(group)
        if not self._due[deadline]:
            del self._due[deadline]

    def _step_of_next_group(self) -> int:
        """The next group needs a seat in this step, or in a later one."""
        seats_claimed = self.state.admitted - self.state.set_aside
        return self.state.first_step + seats_claimed // self.limits.prompts

    def _replica_for_new_group(self) -> str | None:
        limits, earliest_step = self.limits, self._step_of_next_group()
        oldest_version = earliest_step - limits.lead_in_force - 1
        if earliest_step > limits.steps or oldest_version > self._newest_version:
            return None
        # A group starts together, so that its prompt is computed once.
        return self._least_loaded(oldest_version, room=min(limits.samples, limits.max_running))

    def _least_loaded(self, oldest_version: int, room: int) -> str | None:
        chosen, least = None, self.limits.max_running - room + 1
        for name, replica in self.replicas.items():
            load = len(replica.leases) + replica.reserved  # spelled out: this loop is the hot one
            if load < least and replica.version >= oldest_version and name not in self.draining:
                chosen, least = name, load
        return chosen

    def _admit(self, version: int) -> int:
        unfinished = dict.fromkeys(range(self.limits.samples), version)
        return self._enter(Admission(version + self.limits.max_lag + 1, unfinished))

    def _enter(self, admission: Admission) -> int:
        group = self.state.admitted
        self.state.admitted += 1
        self.state.admissions[group] = admission
        self._due[admission.deadline].add(group)
        return group

    def _wait_for_lease(self, group: int, index: int) -> None:
        admission = self.admission_of(group)
        waiting = self._unleased.setdefault(admission.unfinished[index], [])
        heapq.heappush(waiting, (admission.deadline, group, index))

    def _lease_interrupted(self) -> list[Lease]:
        """Lease the earliest deadlines first, without a look at those that no replica can take."""
        leases, versions = [], set(self._unleased)
        while versions:
            version = min(versions, key=lambda version: self._unleased[version][0])
            if (name := self._least_loaded(version, room=1)) is None:
                versions = {older for older in versions if older < version}
                continue
            _, group, index = heapq.heappop(self._unleased[version])
            if not self._unleased[version]:
                del self._unleased[version]
                versions.remove(version)
            # A group that is in neither of these has been set aside.
            if group in self.state.admissions or group in self.state.stragglers:
                leases.append(self._lease(group, index, name))
        return leases

    def _lease(self, group: int, index: int, name: str) -> Lease:
        lease = Lease(next(self._lease_ids), group, index, name)
        self.leases[lease.id] = self._leased[group, index] = lease
        self.replicas[name].leases.add(lease.id)
        self.at_work[name] = None
        return lease

    def _release(self, lease_id: int) -> Lease:
        lease = self.leases.pop(lease_id)
        del self._leased[lease.group, lease.index]
        self.replicas[lease.replica].leases.remove(lease_id)
        if not self.replicas[lease.replica].leases:
            del self.at_work[lease.replica]
        return lease
