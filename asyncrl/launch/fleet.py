"""What the driver has heard from each running role, and which role is at fault.

A `Fleet` is given the time with each observation, and starts or ends no process itself.
"""

import itertools
import math
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncrl.config.schema import FaultSettings
from asyncrl.wire import messages as m
from asyncrl.wire.status import role_name

LONGEST_TICK_S = 0.5


class RoleId(NamedTuple):
    """Identifies one start of one role."""

    kind: str
    number: int  # the replica, or the rank
    attempt: int
    node: int = 0  # which of a replica's nodes it runs on

    @property
    def name(self) -> str:
        return role_name(self.kind, self.number, self.node)


@dataclass(frozen=True)
class ProcessState:
    """What a launcher knows of a role's process."""

    host: str | None = None  # None until its machine has answered
    pid: int | None = None
    exit_code: int | None = None
    working: bool = True  # it computes or reads a disk, as in an import that delays heartbeats


@dataclass
class RunningRole:
    id: RoleId
    started_at: float
    heard_at: float
    owing_since: float  # when the role last made progress, or took on work
    process: ProcessState = field(default_factory=ProcessState)
    beat: m.Heartbeat | None = None
    failure: m.Failed | None = None
    failure_order: int = -1  # its place among all failures; a silent death comes first

    @property
    def ready(self) -> bool:
        return self.beat is not None and self.beat.ready

    @property
    def is_broken(self) -> bool:
        return bool(self.process.exit_code or self.failure)

    @property
    def doing(self) -> str:
        if self.beat is not None:
            return self.beat.doing
        return "starting" if self.process.pid else "waiting for its node to answer"


@dataclass(frozen=True)
class Fault:
    """A fault names the role that died, froze or failed, and says how."""

    role: RunningRole
    reason: str
    fatal: bool  # a restart would not help
    is_stuck: bool = False  # the process is alive, so its stacks can show where it is stuck


class Fleet:
    """The fleet holds the roles that have been started and not yet killed."""

    def __init__(self, settings: FaultSettings, exit_delay_s: float) -> None:
        self.roles: dict[str, RunningRole] = {}
        self._settings = settings
        self._exit_delay_s = exit_delay_s  # how long it may take to hear that a process has ended
        self.now = 0.0  # seconds that the driver was awake to hear the roles
        self._observed_at: float | None = None
        self._progress_at = 0.0
        self._broken_at = math.inf
        self._failures = itertools.count()

    def add(self, role: RoleId) -> None:
        self.roles[role.name] = RunningRole(role, self.now, self.now, self.now)

    def remove(self, names: list[str]) -> None:
        for name in names:
            del self.roles[name]
        if not self.has_broken_role:
            self._broken_at = math.inf

    def observe(
        self,
        now: float,
        processes: dict[str, ProcessState],
        messages: Iterable[m.Heartbeat | m.Failed],
    ) -> None:
        # If the driver itself was frozen or busy, the roles' silence meanwhile means nothing.
        if self._observed_at is not None:
            self.now += min(now - self._observed_at, LONGEST_TICK_S)
        self._observed_at = now
        for name, state in processes.items():
            self.roles[name].process = state
        for message in messages:
            self._hear(message)
        if self.has_broken_role:
            self._broken_at = min(self._broken_at, self.now)

    @property
    def has_broken_role(self) -> bool:
        return any(role.is_broken for role in self.roles.values())

    def replicas(self) -> dict[int, list[str]]:
        """List the names of each replica's roles, of which it has one on each of its nodes."""
        replicas: dict[int, list[str]] = {}
        for name, role in self.roles.items():
            if role.id.kind == "rollout":
                replicas.setdefault(role.id.number, []).append(name)
        return replicas

    def first_fault(self) -> Fault | None:
        """Find the cause, and not its echoes: when one rank dies, the others fail soon after."""
        if broken := [role for role in self.roles.values() if role.is_broken]:
            if self.now < self._broken_at + self._exit_delay_s:
                return None  # last words may still be on their way
            return self._explain(min(broken, key=lambda role: role.failure_order))
        return next(filter(None, map(self._missed_deadline, self.roles.values())), None)

    def replicas_lost_with(self, lost: RunningRole) -> set[int]:
        """A role's replica, and those on its node that are quiet or dead too, are one fault."""
        replicas = {lost.id.number}
        for role in self.roles.values():
            is_quiet = role.ready and self.now - role.heard_at > self._settings.frozen_s / 2
            is_neighbour = role.id.kind == "rollout" and role.process.host == lost.process.host
            if is_neighbour and (is_quiet or role.is_broken):
                replicas.add(role.id.number)
        return replicas

    def is_stalled(self) -> bool:
        if not all(role.ready for role in self.roles.values()):
            self._progress_at = self.now  # a start has its own deadline
        return self.now - self._progress_at > self._settings.stall_s

    def expect_progress_soon(self) -> None:
        """Leave even a run that has stalled `faults.frozen_s` in which to begin saving."""
        soonest = self.now + self._settings.frozen_s - self._settings.stall_s
        self._progress_at = max(self._progress_at, soonest)

    def describe(self) -> list[dict[str, Any]]:
        """List the roles as `status.json` has them."""
        return [
            {
                "name": name,
                "host": role.process.host,
                "pid": role.process.pid,
                "ready": role.ready,
                "doing": role.doing,
            }
            for name, role in self.roles.items()
        ]

    def _hear(self, message: m.Heartbeat | m.Failed) -> None:
        role = self.roles.get(message.name)
        if role is None or role.id.attempt != message.attempt:
            return
        role.heard_at = self.now
        if isinstance(message, m.Failed):
            role.failure, role.failure_order = message, next(self._failures)
            return
        last = role.beat
        # Taking on work counts, so that a stuck replica is found before the whole run has stalled.
        if last is None or last.progress != message.progress or message.has_work > last.has_work:
            self._progress_at = role.owing_since = self.now
        role.beat = message

    def _explain(self, role: RunningRole) -> Fault:
        if role.failure is not None:
            # An error before the run has ever worked is a mistake in the set-up, not bad luck.
            is_first_start = not role.ready and role.id.attempt == 0
            fatal = role.failure.fatal or is_first_start
            return Fault(role, f"failed: {role.failure.summary}", fatal)
        code = role.process.exit_code or 0
        if code < 0:
            return Fault(role, f"was killed by {signal.Signals(-code).name}.", fatal=False)
        return Fault(role, f"exited with code {code}.", fatal=False)

    def _missed_deadline(self, role: RunningRole) -> Fault | None:
        settings = self._settings
        if not role.ready:
            if self.now - role.started_at > settings.start_s:
                reason = f"was not ready within faults.start_s={settings.start_s:g}: {role.doing}."
                return Fault(role, reason, fatal=True)
            if role.process.working:
                role.heard_at = self.now
        if self.now - role.heard_at > settings.frozen_s and role.process.exit_code is None:
            reason = f"is frozen: no heartbeat for {settings.frozen_s:g} s, while {role.doing}."
            return Fault(role, reason, fatal=False)
        if role.beat and role.beat.has_work and self.now - role.owing_since > settings.stall_s:
            reason = f"made no progress for faults.stall_s={settings.stall_s:g}, {role.doing}."
            return Fault(role, reason, fatal=False, is_stuck=True)
        return None
