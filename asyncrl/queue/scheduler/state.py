"""What the scheduler is told, what it hands out, and what it keeps."""

from dataclasses import dataclass, field

from msgspec import Struct


@dataclass(frozen=True)
class Limits:
    steps: int
    prompts: int  # seats in a step
    samples: int  # trajectories in a group
    max_lag: int
    max_running: int  # trajectories on one replica


class Lease(Struct, frozen=True):
    """One replica's sole right to extend one trajectory."""

    id: int
    group: int
    index: int
    replica: str


class Admission(Struct):
    """An admitted group that is not yet trained, or the stragglers of one that was split."""

    deadline: int
    unfinished: dict[int, int]  # by trajectory: the oldest version that may continue it
    excused: bool = False  # from its deadline, so no seat is kept for it


class SchedulerState(Struct):
    """All that outlives a restart. Replicas, leases and seats do not."""

    step: int = 1  # the open one
    admitted: int = 0
    trained: int = 0
    skipped: int = 0  # had a seat in a step whose update was skipped
    set_aside: int = 0  # gave their seat back
    tickets: dict[int, Admission] = {}
    stragglers: dict[int, Admission] = {}  # that still run, by group
    joining: list[tuple[int, int]] = []  # stragglers that have ended: group and index


@dataclass
class Replica:
    version: int
    leases: set[int] = field(default_factory=set)
    reserved: int = 0  # slots that evaluation holds
    draining: bool = False  # it finishes what it has, and gets no more

    @property
    def load(self) -> int:
        return len(self.leases) + self.reserved
