"""Who samples what, and which groups each step trains on.

A pure state machine: events in, decisions out. A group goes

    running -> ready -> seated -> trained
       `-> set aside                `-> skipped with its step

Steps count from 1, and version v is the weights after v steps. A group admitted at version v is
due in step v + max_lag + 1, and none of its tokens is older than v. So the staleness bound holds
as long as every group is seated by its deadline, and the rule in `take_seats` sees to that.

A step waits for a group that is `overdue`, unless the caller has it `split`, `withdraw`n or
`excuse`d.
"""

import heapq
import math
from collections import defaultdict, deque

from asyncrl.queue.scheduler.state import Admission, Lease, Limits, Replica, SchedulerState

__all__ = ["Lease", "Limits", "Scheduler", "SchedulerState"]

ResponseId = tuple[int, int]  # a trajectory's group, and its index there


class Scheduler:
    def __init__(self, limits: Limits, books: SchedulerState | None = None) -> None:
        self.limits = limits  # may be replaced at any time
        self.books = books or SchedulerState()
        self.replicas: dict[str, Replica] = {}
        self.leases: dict[int, Lease] = {}
        self.seated: list[int] = []
        self.joined: list[ResponseId] = []  # the open step's stragglers, the first of books.joining
        self._leases_issued = 0
        self._newest_version = 0
        self._leased: dict[ResponseId, Lease] = {}
        self._unleased: list[ResponseId] = []
        self._ready: list[tuple[int, int]] = []  # a heap of deadline and group
        self._ready_late: deque[int] = deque()  # those that were excused
        self._due: dict[int, set[int]] = defaultdict(set)  # groups without a seat, by deadline
        for group, ticket in [*self.books.tickets.items(), *self.books.stragglers.items()]:
            self._unleased.extend((group, index) for index in ticket.unfinished)
        for group, ticket in self.books.tickets.items():
            if not ticket.excused:
                self._due[ticket.deadline].add(group)
            if not ticket.unfinished:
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
        self._unleased.append((lease.group, lease.index))

    def tokens_sampled(self, lease_id: int, version: int) -> None:
        lease = self.leases[lease_id]
        unfinished = self.ticket_of(lease.group).unfinished
        unfinished[lease.index] = max(unfinished[lease.index], version)

    def trajectory_done(self, lease_id: int) -> bool:
        """True if its group waited for it last; `make_ready` or `set_aside` must then follow."""
        lease = self._release(lease_id)
        unfinished = self.ticket_of(lease.group).unfinished
        del unfinished[lease.index]
        if lease.group not in self.books.stragglers:
            return not unfinished
        if not unfinished:
            del self.books.stragglers[lease.group]
        return False

    def make_ready(self, group: int) -> None:
        ticket = self.books.tickets[group]
        if ticket.excused:
            self._ready_late.append(group)
        else:
            heapq.heappush(self._ready, (ticket.deadline, group))

    def make_straggler_ready(self, group: int, index: int) -> None:
        self.books.joining.append((group, index))

    def set_aside(self, group: int) -> None:
        self._no_longer_due(group)
        del self.books.tickets[group]
        self.books.set_aside += 1

    def withdraw(self, group: int) -> list[Lease]:
        """Set aside a group that may not have finished. Returns the leases that are now void."""
        places = [(group, index) for index in self.ticket_of(group).unfinished]
        void = [self._release(self._leased[place].id) for place in places if place in self._leased]
        self._unleased = [place for place in self._unleased if place[0] != group]
        self.books.stragglers.pop(group, None)
        self.set_aside(group)
        return void

    def split(self, group: int) -> list[int]:
        """Returns its stragglers. For the others, `make_ready` or `withdraw` must follow."""
        ticket = self.books.tickets[group]
        self.books.stragglers[group] = ticket
        self.books.tickets[group] = Admission(ticket.deadline, {})
        return list(ticket.unfinished)

    def excuse(self, group: int) -> None:
        """Once it is ready, it takes the first seat that no deadline needs."""
        self._no_longer_due(group)
        self.books.tickets[group].excused = True

    def commit_step(self, skipped: bool = False) -> list[int]:
        """Close the open step, and return the groups that had its seats."""
        assert self.free_seats == 0
        groups, self.seated = self.seated, []
        for group in groups:
            del self.books.tickets[group]
        del self.books.joining[: len(self.joined)]
        self.joined = []
        if skipped:
            self.books.skipped += len(groups)
        else:
            self.books.trained += len(groups)
        self.books.step += 1
        return groups

    # Decisions

    def dispatch(self) -> list[Lease]:
        """Lease out what can run now: interrupted trajectories first, then new groups."""
        leases = self._lease_interrupted() if self._unleased else []
        while (name := self._replica_for_new_group()) is not None:
            group = self._admit(self.replicas[name].version)
            room = self.room(name)
            for index in range(self.limits.samples):
                if index < room:
                    leases.append(self._lease(group, index, name))
                else:
                    self._unleased.append((group, index))
        return leases

    def take_stragglers(self) -> list[ResponseId]:
        """Those that join the open step, which they can until its last seat is taken."""
        places = self.books.joining[len(self.joined) :] if self.free_seats else []
        self.joined += places
        return places

    def take_seats(self) -> list[int]:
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

    # Questions

    @property
    def free_seats(self) -> int:
        return self.limits.prompts - len(self.seated)

    def room(self, name: str) -> int:
        return self.limits.max_running - self.replicas[name].load

    def ticket_of(self, group: int) -> Admission:
        return self.books.stragglers.get(group) or self.books.tickets[group]

    def oldest_version_for(self, lease: Lease) -> int:
        return self.ticket_of(lease.group).unfinished[lease.index]

    def overdue(self) -> list[int]:
        """After `take_seats`: the running groups due now, if ready ones could end the step."""
        if not 0 < self.free_seats <= len(self._ready) + len(self._ready_late):
            return []
        due = self._due.get(self.books.step, ())
        return sorted(group for group in due if self.books.tickets[group].unfinished)

    def can_split(self, group: int) -> bool:
        finished = self.limits.samples - len(self.books.tickets[group].unfinished)
        return finished >= max(2, self.limits.samples / 2)

    def live_groups(self) -> set[int]:
        """Those of which any part is still to be trained."""
        books = self.books
        return {*books.tickets, *books.stragglers, *(group for group, _ in books.joining)}

    def counts(self) -> dict[str, int]:
        """admitted = running + ready + trained + set_aside, at every moment."""
        ready = len(self._ready) + len(self._ready_late) + len(self.seated)
        return {
            "admitted": self.books.admitted,
            "running": len(self.books.tickets) - ready,
            "ready": ready,
            "trained": self.books.trained,
            "set_aside": self.books.set_aside + self.books.skipped,
        }

    def _can_spare_seat(self, deadline: float) -> bool:
        """Would the groups that are due before `deadline` still fit with one seat less?"""
        due = 0
        for earlier in sorted(self._due):
            if earlier >= deadline:
                break
            due += len(self._due[earlier])
            seats = self.free_seats + (earlier - self.books.step) * self.limits.prompts
            if due >= seats:
                return False
        return True

    def _no_longer_due(self, group: int) -> None:
        deadline = self.books.tickets[group].deadline
        self._due[deadline].discard(group)
        if not self._due[deadline]:
            del self._due[deadline]

    def _replica_for_new_group(self) -> str | None:
        limits = self.limits
        seats_claimed = self.books.admitted - self.books.set_aside
        # The next group needs a seat in this step, or in a later one.
        earliest_step = seats_claimed // limits.prompts + 1
        oldest_version = earliest_step - limits.max_lag - 1
        if earliest_step > limits.steps or oldest_version > self._newest_version:
            return None
        # A group starts together, so that its prompt is computed once.
        return self._least_loaded(oldest_version, room=min(limits.samples, limits.max_running))

    def _least_loaded(self, oldest_version: int, room: int) -> str | None:
        chosen, least = None, self.limits.max_running - room + 1
        for name, replica in self.replicas.items():
            load = len(replica.leases) + replica.reserved  # spelled out: this loop is the hot one
            if load < least and replica.version >= oldest_version and not replica.draining:
                chosen, least = name, load
        return chosen

    def _admit(self, version: int) -> int:
        group = self.books.admitted
        self.books.admitted += 1
        deadline = version + self.limits.max_lag + 1
        unfinished = dict.fromkeys(range(self.limits.samples), version)
        self.books.tickets[group] = Admission(deadline, unfinished)
        self._due[deadline].add(group)
        return group

    def _lease_interrupted(self) -> list[Lease]:
        leases = []
        waiting, self._unleased = self._unleased, []
        for group, index in sorted(waiting, key=lambda at: (self.ticket_of(at[0]).deadline, at)):
            name = self._least_loaded(self.ticket_of(group).unfinished[index], room=1)
            if name is None:
                self._unleased.append((group, index))
            else:
                leases.append(self._lease(group, index, name))
        return leases

    def _lease(self, group: int, index: int, name: str) -> Lease:
        lease = Lease(self._leases_issued, group, index, name)
        self._leases_issued += 1
        self.leases[lease.id] = self._leased[group, index] = lease
        self.replicas[name].leases.add(lease.id)
        return lease

    def _release(self, lease_id: int) -> Lease:
        lease = self.leases.pop(lease_id)
        del self._leased[lease.group, lease.index]
        self.replicas[lease.replica].leases.remove(lease_id)
        return lease
