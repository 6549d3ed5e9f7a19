"""What the supervisor can ask the driver to do."""

from pathlib import Path
from typing import NamedTuple

from asyncrl.launch.fleet import RoleId
from asyncrl.wire.messages import Message


class StartRoles(NamedTuple):
    """Start one role, or the roles on all nodes of one replica."""

    roles: list[RoleId]


class KillRoles(NamedTuple):
    names: list[str]


class ReserveReplicas(NamedTuple):
    """Hold devices for this many replicas, and give back any others."""

    replicas: int


class TellQueue(NamedTuple):
    message: Message


class Say(NamedTuple):
    """Show this to the user."""

    text: str


class RecordRestart(NamedTuple):
    step: int
    role: str
    error: str


class FailRun(NamedTuple):
    error: str


class ExplainStall(NamedTuple):
    """Call `Supervisor.fail` with the roles' stacks, and these counts of groups by state."""

    groups: dict[str, int]


class SaveStacks(NamedTuple):
    """Write every role's stacks to this file."""

    file: Path


Order = (
    StartRoles
    | KillRoles
    | ReserveReplicas
    | TellQueue
    | Say
    | RecordRestart
    | FailRun
    | ExplainStall
    | SaveStacks
)
