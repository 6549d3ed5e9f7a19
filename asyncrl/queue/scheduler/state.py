"""The records that the scheduler is given, hands out and keeps."""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from asyncrl.config.staleness import Overdue

ResponseId = tuple[int, int]  # the number of a response's group, and its index in that group


@dataclass(frozen=True)
class Limits:
    """The settings that the scheduler obeys."""

    steps: int
    prompts: int  # seats in a step
    samples: int  # trajectories in a group
    max_lag: int
    max_running: int  # trajectories on one replica
    overdue: Overdue = "wait"
    publish_every: int = 1
    lead: int | None = None  # steps of groups that are admitted ahead. None: max_lag

    @property
    def lead_in_force(self) -> int:
        return self.max_lag if self.lead is None else self.within(self.lead)

    def within(self, lead: int) -> int:
        """Keep a lead under the bound, and high enough for the steps up to the next version."""
        return min(max(lead, self.publish_every - 1), self.max_lag)


class Lease(Struct, frozen=True):
    """A lease is one replica's sole right to extend one trajectory."""

    id: int
    group: int
    index: int
    replica: str


class Admission(Struct):
    """The terms of a group that is not yet trained, or of the stragglers of a split group."""

    deadline: int  # the last step that may train on the group
    unfinished: dict[int, int]  # by trajectory: the oldest version that may continue it
    excused: bool = False  # the group may miss its deadline, so no seat is kept for it


class SchedulerState(Struct):
    """All of the scheduler that outlives a restart. Replicas, leases and seats do not."""

    step: int = 1  # the open step
    first_step: int = 1  # The counts below start with this step, which is later in a fork.
    # These four count groups.
    admitted: int = 0
    trained: int = 0
    skipped: int = 0  # groups that had a seat in a step whose update was skipped
    set_aside: int = 0  # groups that gave their seat back
    # These two are by group. Checkpoints store the first under an older name.
    admissions: dict[int, Admission] = msgspec.field(default_factory=dict, name="tickets")
    stragglers: dict[int, Admission] = {}  # the stragglers that are still running
    joining: list[ResponseId] = []  # stragglers that have ended, and wait to join a step


@dataclass
class Replica:
    """The scheduler's view of one replica: the version that it serves, and its load."""

    version: int
    leases: set[int] = field(default_factory=set)
    reserved: int = 0  # slots that evaluation holds

    @property
    def load(self) -> int:
        return len(self.leases) + self.reserved


@dataclass
class HandOut:
    """What `Scheduler.hand_out` has decided for the open step."""

    stragglers: list[ResponseId]  # stragglers join the step, and take no seat
    seated: list[int]  # the groups that took a seat, without their stragglers
    overdue: list[int]  # the groups that held the step up, whatever became of them
    excused: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    void_leases: list[Lease] = field(default_factory=list)  # their replicas should stop sampling
