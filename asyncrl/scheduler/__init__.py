"""Who samples what, and which groups each step trains on.

A pure state machine: events in, decisions out. A group goes

    running -> ready -> seated -> trained
       `-> set aside                `-> skipped with its step

Steps count from 1, and version v is the weights after v steps. A group admitted at version v is
due in step v + max_lag + 1, and none of its tokens is older than v. So the staleness bound holds
as long as every group is seated by its deadline, and the rule in `take_seats` sees to that.
"""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct


@dataclass(frozen=True)
class Limits:
    steps: int
    prompts: int  # seats in a step
    samples: int  # trajectories in a group
    max_lag: int
    max_running: int  # trajectories on one replica


@dataclass(frozen=True)
class Lease:
    """One replica's sole right to extend one trajectory."""

    id: int
    group: int
    index: int
    replica: str


class Ticket(Struct):
    """An admitted group that is not yet trained."""

    deadline: int
    unfinished: dict[int, int]  # by trajectory: the oldest version that may continue it


class Books(Struct):
    """All that outlives a restart. Replicas, leases and seats do not."""

    step: int = 1  # the open one
    admitted: int = 0
    trained: int = 0
    skipped: int = 0  # had a seat in a step whose update was skipped
    set_aside: int = 0  # gave their seat back
    tickets: dict[int, Ticket] = {}


@dataclass
class Replica:
    version: int
    leases: set[int] = field(default_factory=set)
    reserved: int = 0  # slots that evaluation holds
    draining: bool = False  # it finishes what it has, and gets no more

    @property
    def load(self) -> int:
        return len(self.leases) + self.reserved


class Scheduler:
    def __init__(self, limits: Limits, books: Books | None = None) -> None:
        self.limits = limits
        self.books = books or Books()
        self.replicas: dict[str, Replica] = {}
        self.leases: dict[int, Lease] = {}
        self.seated: list[int] = []
        self._leases_issued = 0
        self._unleased: list[tuple[int, int]] = []  # group and index
        self._ready: list[tuple[int, int]] = []  # a heap of deadline and group
        self._due: Counter[int] = Counter()  # groups without a seat, by deadline
        for group, ticket in self.books.tickets.items():
            self._due[ticket.deadline] += 1
            self._unleased.extend((group, index) for index in ticket.unfinished)
            if not ticket.unfinished:
                self.make_ready(group)

    # Events

    def replica_serves(self, name: str, version: int) -> None:
        self.replicas.setdefault(name, Replica(version)).version = version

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
        unfinished = self.books.tickets[lease.group].unfinished
        unfinished[lease.index] = max(unfinished[lease.index], version)

    def trajectory_done(self, lease_id: int) -> bool:
        """True if it was its group's last; `make_ready` or `set_aside` must then follow."""
        lease = self._release(lease_id)
        unfinished = self.books.tickets[lease.group].unfinished
        del unfinished[lease.index]
        return not unfinished

    def make_ready(self, group: int) -> None:
        heapq.heappush(self._ready, (self.books.tickets[group].deadline, group))

    def set_aside(self, group: int) -> None:
        self._no_longer_due(self.books.tickets.pop(group).deadline)
        self.books.set_aside += 1

    def withdraw(self, group: int) -> None:
        """Set aside a group that has not finished."""
        for lease in [lease for lease in self.leases.values() if lease.group == group]:
            self._release(lease.id)
        self._unleased = [place for place in self._unleased if place[0] != group]
        self.set_aside(group)

    def commit_step(self, skipped: bool = False) -> list[int]:
        """Close the open step, and return its groups."""
        assert self.free_seats == 0
        groups, self.seated = self.seated, []
        for group in groups:
            del self.books.tickets[group]
        if skipped:
            self.books.skipped += len(groups)
        else:
            self.books.trained += len(groups)
        self.books.step += 1
        return groups

    # Decisions

    def dispatch(self) -> list[Lease]:
        """Lease out what can run now: interrupted trajectories first, then new groups."""
        leases = self._lease_interrupted()
        while (name := self._replica_for_new_group()) is not None:
            group = self._admit(self.replicas[name].version)
            for index in range(self.limits.samples):
                if self.room(name) > 0:
                    leases.append(self._lease(group, index, name))
                else:
                    self._unleased.append((group, index))
        return leases

    def take_seats(self) -> list[int]:
        """Seat ready groups in the open step, earliest deadline first."""
        groups = []
        while self._ready and self.free_seats > 0 and self._can_spare_seat(self._ready[0][0]):
            deadline, group = heapq.heappop(self._ready)
            self._no_longer_due(deadline)
            self.seated.append(group)
            groups.append(group)
        return groups

    # Questions

    @property
    def free_seats(self) -> int:
        return self.limits.prompts - len(self.seated)

    def room(self, name: str) -> int:
        return self.limits.max_running - self.replicas[name].load

    def oldest_version_for(self, lease: Lease) -> int:
        return self.books.tickets[lease.group].unfinished[lease.index]

    def counts(self) -> dict[str, int]:
        """admitted = running + ready + trained + set_aside, at every moment."""
        ready = len(self._ready) + len(self.seated)
        return {
            "admitted": self.books.admitted,
            "running": len(self.books.tickets) - ready,
            "ready": ready,
            "trained": self.books.trained,
            "set_aside": self.books.set_aside + self.books.skipped,
        }

    def _can_spare_seat(self, deadline: int) -> bool:
        """Would the groups that are due before `deadline` still fit with one seat less?"""
        due = 0
        for earlier in sorted(self._due):
            if earlier >= deadline:
                break
            due += self._due[earlier]
            seats = self.free_seats + (earlier - self.books.step) * self.limits.prompts
            if due >= seats:
                return False
        return True

    def _no_longer_due(self, deadline: int) -> None:
        self._due[deadline] -= 1
        if self._due[deadline] == 0:
            del self._due[deadline]

    def _replica_for_new_group(self) -> str | None:
        limits = self.limits
        seats_claimed = self.books.admitted - self.books.set_aside
        if seats_claimed >= limits.steps * limits.prompts:
            return None
        # The next group needs a seat in this step, or in a later one.
        earliest_step = seats_claimed // limits.prompts + 1
        # A group starts together, so that its prompt is computed once.
        room = min(limits.samples, limits.max_running)
        return self._least_loaded(earliest_step - limits.max_lag - 1, room)

    def _least_loaded(self, oldest_version: int, room: int) -> str | None:
        able = [
            name
            for name, replica in self.replicas.items()
            if not replica.draining and replica.version >= oldest_version
            if self.room(name) >= room
        ]
        return max(able, key=self.room, default=None)

    def _admit(self, version: int) -> int:
        group = self.books.admitted
        self.books.admitted += 1
        deadline = version + self.limits.max_lag + 1
        unfinished = dict.fromkeys(range(self.limits.samples), version)
        self.books.tickets[group] = Ticket(deadline, unfinished)
        self._due[deadline] += 1
        return group

    def _lease_interrupted(self) -> list[Lease]:
        leases = []
        waiting, self._unleased = sorted(self._unleased), []
        for group, index in waiting:
            name = self._least_loaded(self.books.tickets[group].unfinished[index], room=1)
            if name is None:
                self._unleased.append((group, index))
            else:
                leases.append(self._lease(group, index, name))
        return leases

    def _lease(self, group: int, index: int, name: str) -> Lease:
        lease = Lease(self._leases_issued, group, index, name)
        self._leases_issued += 1
        self.leases[lease.id] = lease
        self.replicas[name].leases.add(lease.id)
        return lease

    def _release(self, lease_id: int) -> Lease:
        lease = self.leases.pop(lease_id)
        self.replicas[lease.replica].leases.remove(lease_id)
        return lease
