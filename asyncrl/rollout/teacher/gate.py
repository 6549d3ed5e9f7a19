"""A response counts as scored only once the queue has its teacher's values."""

from concurrent.futures import Future
from typing import TYPE_CHECKING

from msgspec.structs import replace

from asyncrl.algo.streams.teacher_logprobs import STREAM
from asyncrl.config.distillation import teachers_of
from asyncrl.role import Role
from asyncrl.rollout.outbox import Outbox
from asyncrl.rollout.running_task import RunningTask
from asyncrl.wire import messages as m

if TYPE_CHECKING:  # A run without a teacher does not import the HTTP client.
    from asyncrl.rollout.teacher.asking import Teachers, Verdict


class TeacherGate:
    """Every `Scored` passes this gate, which holds it back while a teacher has yet to answer."""

    def __init__(self, role: Role, outbox: Outbox) -> None:
        self._outbox, self._heartbeat = outbox, role.heartbeat
        self._teachers: Teachers | None = None
        if teachers_of(role.config):
            from asyncrl.rollout.teacher import asking

            self._teachers = asking.Teachers(role)
        self._asked: dict[int, Future[Verdict]] = {}  # by lease
        self.held: dict[int, tuple[RunningTask, m.Scored]] = {}  # by lease

    def ask(self, task: m.Task) -> None:
        """Have a finished response scored. Any values from before a restart are replaced."""
        if self._teachers and (future := self._teachers.submit(task)):
            self._asked[task.lease] = future

    def send(self, running: RunningTask, scored: m.Scored) -> None:
        if scored.error is None and scored.lease in self._asked:
            self.held[scored.lease] = running, scored
        else:
            self.cancel(scored.lease)
            self._outbox.send(scored)

    def cancel(self, lease: int) -> None:
        self.held.pop(lease, None)
        if future := self._asked.pop(lease, None):
            future.cancel()

    def send_answered(self) -> None:
        if self.held:
            self._heartbeat.advance()  # A slow teacher is no stall, since it has its own deadline.
        for lease in [lease for lease in self.held if self._asked[lease].done()]:
            (running, scored), verdict = self.held.pop(lease), self._asked.pop(lease).result()
            if isinstance(verdict, str):
                scored = replace(scored, reward=None, error=verdict, teacher_failed=True)
            else:
                for sequence, values in enumerate(verdict):
                    part = m.StreamPart(lease, STREAM.name, 0, values.tobytes(), sequence)
                    self._outbox.send(part)
            self._outbox.send(replace(scored, outside_s=running.outside.seconds))

    def close(self) -> None:
        if self._teachers:
            self._teachers.close()
