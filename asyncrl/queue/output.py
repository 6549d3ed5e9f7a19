"""What the queue's core asks of the server around it: messages to send, and records to write."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncrl.queue.evaluation import Evaluated
from asyncrl.queue.groups import Finished
from asyncrl.queue.state import PackedState
from asyncrl.trajectory import Group
from asyncrl.wire.messages import Message, Report


class StepClosed(NamedTuple):
    row: dict[str, Any]  # for metrics.jsonl
    groups: list[Group]
    spans: list[dict[str, Any]]  # for timeline.jsonl


class StepCrashed(NamedTuple):
    """A rank failed after these groups. It waits for them to be saved, since the run ends then."""

    step: int
    groups: list[Group]
    rank: bytes  # the connection of the rank that failed


class GroupSetAside(NamedTuple):
    finished: Finished
    step: int


class StartCheckpoint(NamedTuple):
    """Write the queue's part into the checkpoint's draft."""

    step: int
    state: PackedState


class CommitCheckpoint(NamedTuple):
    """The learner's part is in the draft too, so the checkpoint is whole."""

    step: int


class PruneCheckpoints(NamedTuple):
    """Delete old checkpoints, except those of the versions that await their evaluation."""

    awaiting_scores: set[int]


Record = (
    StepClosed
    | StepCrashed
    | GroupSetAside
    | Evaluated
    | StartCheckpoint
    | CommitCheckpoint
    | PruneCheckpoints
)


@dataclass
class QueueOutput:
    """Each list is in the order in which it must be carried out."""

    messages: list[tuple[bytes, Message]] = field(default_factory=list)  # each with its receiver
    reports: list[Report] = field(default_factory=list)  # for the driver to show
    records: list[Record] = field(default_factory=list)
    has_more: bool = False  # if true, the loop should not wait for a message before its next turn
    made_progress: bool = False  # the run progressed in a way that only the queue can report
