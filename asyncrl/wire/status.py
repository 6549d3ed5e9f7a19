"""What the queue tells the driver about itself with every heartbeat, and the roles' names."""

from enum import Enum

from msgspec import Struct


class Phase(Enum):
    """The stage that a run is in.

    TRAINING -> LAST_EVALUATIONS -> FINISHED
    TRAINING -> STOPPING -> STOPPED, or FINISHED if nothing was left to do
    TRAINING -> STOPPING -> FAILED, or LAST_EVALUATIONS -> FAILED, after a fault that repeats
    TRAINING, LAST_EVALUATIONS or STOPPING -> SAVING_TARGET -> FINISHED
    """

    TRAINING = "training"
    LAST_EVALUATIONS = "last evaluations"  # the learner is done, and some versions await scores
    STOPPING = "stopping"  # the learner has been told to save a checkpoint and end
    SAVING_TARGET = "saving target"  # the learner writes the version that reached eval.target
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"

    @property
    def gives_out_work(self) -> bool:
        return self in (Phase.TRAINING, Phase.LAST_EVALUATIONS)

    @property
    def is_final(self) -> bool:
        return self in (Phase.FINISHED, Phase.STOPPED, Phase.FAILED)


class QueueStatus(Struct, frozen=True):
    address: str
    phase: Phase
    step: int  # the last one that was closed
    groups: dict[str, int]  # how many are in each state
    evicted: dict[str, int]  # by replica: the last attempt that was evicted
    refused: dict[str, int]  # by reason: how many messages were not acted on
    failure: str | None = None  # why the queue ends the run


def role_name(kind: str, index: int, node: int = 0) -> str:
    """Name a role as logs and messages do, such as `queue`, `learner-3` or `rollout-0-node-1`."""
    name = kind if kind in ("queue", "weights") else f"{kind}-{index}"
    return f"{name}-node-{node}" if node else name
