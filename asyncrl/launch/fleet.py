"""The roles that are running, and what the driver has heard from each."""

import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import FaultSettings
from asyncrl.launch.local import LocalLauncher
from asyncrl.role import RoleSpec
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener

TICK_S = 0.05
LONGEST_TICK_S = 0.5


@dataclass
class Member:
    spec: RoleSpec
    process: subprocess.Popen[bytes]
    started_at: float
    heard_at: float
    beat: m.Heartbeat | None = None
    failure: m.Failed | None = None
    failed_at: float = float("-inf")  # one that died without a word comes first

    @property
    def ready(self) -> bool:
        return self.beat is not None and self.beat.ready

    @property
    def doing(self) -> str:
        return self.beat.doing if self.beat else "starting"


@dataclass(frozen=True)
class Fault:
    member: Member
    reason: str
    fatal: bool  # a restart would not help


class Fleet:
    def __init__(
        self,
        launcher: LocalLauncher,
        key: bytes,
        settings: FaultSettings,
        on_report: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self.members: dict[str, Member] = {}
        self.listener = Listener(key)
        self._launcher = launcher
        self._settings = settings
        self._on_report = on_report
        self._now = 0.0  # seconds that the driver was awake to hear the roles
        self._listened_at = time.monotonic()
        self._progress_at = 0.0

    def start(self, spec: RoleSpec) -> None:
        shutil.rmtree(self._launcher.staging / spec.name, ignore_errors=True)
        self.members[spec.name] = Member(spec, self._launcher.start(spec), self._now, self._now)

    def kill(self, names: list[str]) -> None:
        self._launcher.kill([self.members.pop(name).process for name in names])

    def listen(self) -> None:
        messages = self.listener.receive(TICK_S)
        # If the driver itself was frozen or busy, the roles' silence meanwhile means nothing.
        now = time.monotonic()
        self._now += min(now - self._listened_at, LONGEST_TICK_S)
        self._listened_at = now
        for _, message in messages:
            if isinstance(message, m.Report):
                self._on_report(message.kind, message.row)
            elif isinstance(message, m.Heartbeat | m.Failed):
                self._hear(message)
            else:
                self.listener.refused["unexpected"] += 1

    def first_fault(self) -> Fault | None:
        """The cause, not its echoes: when one rank dies, the others fail soon after."""
        if any(member.process.poll() or member.failure for member in self.members.values()):
            for _ in range(3):  # last words may still be on their way
                self.listen()
            broken = [x for x in self.members.values() if x.process.poll() or x.failure]
            return self._explain(min(broken, key=lambda member: member.failed_at))
        for member in self.members.values():
            if fault := self._overdue(member):
                return fault
        return None

    def is_stalled(self) -> bool:
        if not all(member.ready for member in self.members.values()):
            self._progress_at = self._now  # a start has its own deadline
        return self._now - self._progress_at > self._settings.stall_s

    def stacks(self) -> dict[str, str]:
        return self._launcher.stacks({name: x.process for name, x in self.members.items()})

    def describe(self) -> list[dict[str, Any]]:
        host = socket.gethostname()
        return [
            {"name": name, "host": host, "pid": x.process.pid, "ready": x.ready, "doing": x.doing}
            for name, x in self.members.items()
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

    def _explain(self, member: Member) -> Fault:
        if member.failure is not None:
            # An error before the run has ever worked is a mistake in the set-up, not bad luck.
            is_first_start = not member.ready and member.spec.attempt == 0
            fatal = member.failure.fatal or is_first_start
            return Fault(member, f"failed: {member.failure.summary}", fatal)
        code = member.process.returncode
        if code < 0:
            return Fault(member, f"was killed by {signal.Signals(-code).name}.", fatal=False)
        return Fault(member, f"exited with code {code}.", fatal=False)

    def _overdue(self, member: Member) -> Fault | None:
        settings = self._settings
        if not member.ready:
            if self._now - member.started_at > settings.start_s:
                reason = (
                    f"was not ready within faults.start_s={settings.start_s:g}: {member.doing}."
                )
                return Fault(member, reason, fatal=True)
            if self._launcher.is_working(member.process):
                member.heard_at = self._now
        if self._now - member.heard_at > settings.frozen_s and member.process.poll() is None:
            reason = f"is frozen: no heartbeat for {settings.frozen_s:g} s, while {member.doing}."
            return Fault(member, reason, fatal=False)
        return None
