"""The roles that are running, and what the driver has heard from each."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import FaultSettings
from asyncrl.launch.host import ProcessState
from asyncrl.launch.launcher import Launcher
from asyncrl.role import RoleSpec
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener

TICK_S = 0.05
LONGEST_TICK_S = 0.5


@dataclass
class RunningRole:
    spec: RoleSpec
    process: ProcessState
    started_at: float
    heard_at: float
    beat: m.Heartbeat | None = None
    failure: m.Failed | None = None
    failed_at: float = float("-inf")  # one that died without a word comes first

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
    member: RunningRole
    reason: str
    fatal: bool  # a restart would not help


class Fleet:
    def __init__(
        self,
        launcher: Launcher,
        key: bytes,
        settings: FaultSettings,
        on_report: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self.members: dict[str, RunningRole] = {}
        self.listener = Listener(key, launcher.ip)
        self.launcher = launcher
        self._settings = settings
        self._on_report = on_report
        self._now = 0.0  # seconds that the driver was awake to hear the roles
        self._listened_at = time.monotonic()
        self._progress_at = 0.0

    def start(self, spec: RoleSpec) -> None:
        self.launcher.start(spec)
        self.members[spec.name] = RunningRole(spec, ProcessState(), self._now, self._now)

    def kill(self, names: list[str]) -> None:
        for name in names:
            del self.members[name]
        self.launcher.kill(names)

    def replicas(self) -> dict[int, list[str]]:
        """The names of each replica's roles, one for each of its nodes."""
        replicas: dict[int, list[str]] = {}
        for name, member in self.members.items():
            if member.spec.kind == "rollout":
                replicas.setdefault(member.spec.index, []).append(name)
        return replicas

    def listen(self) -> None:
        messages = self.listener.receive(TICK_S)
        # If the driver itself was frozen or busy, the roles' silence meanwhile means nothing.
        now = time.monotonic()
        self._now += min(now - self._listened_at, LONGEST_TICK_S)
        self._listened_at = now
        for name, state in self.launcher.states().items():
            self.members[name].process = state
        for _, message in messages:
            if isinstance(message, m.Report):
                self._on_report(message.kind, message.row)
            elif isinstance(message, m.Heartbeat | m.Failed):
                self._hear(message)
            else:
                self.listener.refused["unexpected"] += 1

    def first_fault(self) -> Fault | None:
        """The cause, not its echoes: when one rank dies, the others fail soon after."""
        if any(member.is_broken for member in self.members.values()):
            heard_all_at = time.monotonic() + self.launcher.news_delay_s
            while time.monotonic() < heard_all_at:  # last words may still be on their way
                self.listen()
            broken = [member for member in self.members.values() if member.is_broken]
            return self._explain(min(broken, key=lambda member: member.failed_at))
        for member in self.members.values():
            if fault := self._overdue(member):
                return fault
        return None

    def replicas_lost_with(self, lost: RunningRole) -> set[int]:
        """Its own, and those on its node that have gone quiet or died too. That is one fault."""
        replicas = {lost.spec.index}
        for member in self.members.values():
            is_quiet = member.ready and self._now - member.heard_at > self._settings.frozen_s / 2
            is_neighbour = (
                member.spec.kind == "rollout" and member.process.host == lost.process.host
            )
            if is_neighbour and (is_quiet or member.is_broken):
                replicas.add(member.spec.index)
        return replicas

    def is_stalled(self) -> bool:
        if not all(member.ready for member in self.members.values()):
            self._progress_at = self._now  # a start has its own deadline
        return self._now - self._progress_at > self._settings.stall_s

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "host": member.process.host,
                "pid": member.process.pid,
                "ready": member.ready,
                "doing": member.doing,
            }
            for name, member in self.members.items()
        ]

    def _hear(self, message: m.Heartbeat | m.Failed) -> None:
        member = self.members.get(message.name)
        if member is None or member.spec.attempt != message.attempt:
            return
        member.heard_at = self._now
        if isinstance(message, m.Failed):
            member.failure, member.failed_at = message, time.monotonic()
            return
        if member.beat is None or member.beat.progress != message.progress:
            self._progress_at = self._now
        member.beat = message

    def _explain(self, member: RunningRole) -> Fault:
        if member.failure is not None:
            # An error before the run has ever worked is a mistake in the set-up, not bad luck.
            is_first_start = not member.ready and member.spec.attempt == 0
            fatal = member.failure.fatal or is_first_start
            return Fault(member, f"failed: {member.failure.summary}", fatal)
        code = member.process.exit_code or 0
        if code < 0:
            return Fault(member, f"was killed by {signal.Signals(-code).name}.", fatal=False)
        return Fault(member, f"exited with code {code}.", fatal=False)

    def _overdue(self, member: RunningRole) -> Fault | None:
        settings = self._settings
        if not member.ready:
            if self._now - member.started_at > settings.start_s:
                reason = (
                    f"was not ready within faults.start_s={settings.start_s:g}: {member.doing}."
                )
                return Fault(member, reason, fatal=True)
            if member.process.working:
                member.heard_at = self._now
        if self._now - member.heard_at > settings.frozen_s and member.process.exit_code is None:
            reason = f"is frozen: no heartbeat for {settings.frozen_s:g} s, while {member.doing}."
            return Fault(member, reason, fatal=False)
        return None
