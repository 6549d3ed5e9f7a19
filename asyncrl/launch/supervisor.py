"""The driver's loop: start the roles, restart what dies, and end the run or say why it failed."""

import contextlib
import json
import os
import threading
import time
from typing import Any

from asyncrl.config import Config
from asyncrl.errors import RunError
from asyncrl.launch.fleet import Fault, Fleet
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.placement import workers_of
from asyncrl.metrics.display import Display
from asyncrl.role import ModelFacts, RoleSpec
from asyncrl.store import checkpoints
from asyncrl.store.files import append_rows, write_atomically
from asyncrl.store.folder import RunFolder
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

STATUS_EVERY_S = 0.25
STACK_LINES_SHOWN = 8


class Supervisor:
    def __init__(
        self,
        config: Config,
        model: ModelFacts,
        folder: RunFolder,
        launcher: LocalLauncher,
        display: Display,
        stop_signal: threading.Event,
    ) -> None:
        self.config, self.model, self.folder = config, model, folder
        self.staging = launcher.staging
        self.display = display
        self.stop_signal = stop_signal
        self.key = folder.key.read_bytes()
        self.fleet = Fleet(launcher, self.key, config.faults, display.show)
        self.queue: Connection | None = None
        self.queue_details: dict[str, Any] = {}
        self.resume_step: int | None = None
        self.restarts = 0
        self.first_error: str | None = None
        self.stopping = False
        self.status_written_at = 0.0

    def run(self) -> bool:
        """True if the run finished, and False if it was stopped. Raises if it failed."""
        outcome = "failed"
        try:
            self._start_queue()
            while not self._is_over():
                self._tick()
            outcome = "stopped" if self.stopping else "finished"
        finally:
            self._end_roles()
            self.fleet.listener.close(flush=False)
            self._write_status(outcome)
        return outcome == "finished"

    def _is_over(self) -> bool:
        if self.fleet.members["queue"].process.poll() == 0:
            self.fleet.listen()  # for its last reports
            return True
        return self.stopping and self.queue is None  # nothing has run yet

    def _tick(self) -> None:
        self.fleet.listen()
        if beat := self.fleet.members["queue"].beat:
            self.queue_details = beat.details
        if self.queue is None and self.fleet.members["queue"].ready:
            self.queue = Connection(self.queue_details["address"], self.key)
            for kind, index in workers_of(self.config):
                self._start(kind, index)
        if not self.stopping and self._is_asked_to_stop():
            self.stopping = True
            self.display.say("Stopping: saving a checkpoint. Ctrl-C again exits at once.")
            if self.queue is not None:
                self.queue.send(m.Halt())
        if fault := self.fleet.first_fault():
            self._recover(fault)
        elif self.fleet.is_stalled():
            raise RunError(self._explain_stall())
        if time.monotonic() - self.status_written_at > STATUS_EVERY_S:
            self._write_status("stopping" if self.stopping else "running")

    def _is_asked_to_stop(self) -> bool:
        by_role = any(x.beat and x.beat.wants_stop for x in self.fleet.members.values())
        return by_role or self.stop_signal.is_set() or self.folder.stop_request.exists()

    def _start_queue(self) -> None:
        """The queue takes the folder back to the checkpoint, and the others follow once it's up."""
        self.resume_step = checkpoints.latest_step(self.folder)
        self.queue_details = {}
        self._start("queue", 0)

    def _start(self, kind: str, index: int) -> None:
        spec = RoleSpec(
            kind=kind,
            index=index,
            attempt=self.restarts,
            settings=self.config.model_dump(mode="json"),
            run_dir=str(self.folder.root),
            staging_dir=str(self.staging),
            model=self.model,
            resume_step=self.resume_step,
            driver=self.fleet.listener.address,
            queue=self.queue_details.get("address", ""),
            rendezvous=f"file://{self.staging}/rendezvous-{self.restarts}",
        )
        self.fleet.start(spec)

    def _end_roles(self) -> None:
        self.fleet.kill(list(self.fleet.members))
        if self.queue is not None:
            self.queue.close(flush=False)
            self.queue = None

    def _recover(self, fault: Fault) -> None:
        spec = fault.member.spec
        if self.stopping and spec.kind == "rollout":
            self.fleet.kill([spec.name])  # the checkpoint does not need it
            return
        error = f"{spec.name} {fault.reason}"
        self._give_up_if_hopeless(fault, f"{error}\nIts log is {self.folder.logs / spec.name}.log")
        self.restarts += 1
        row = {"time": time.time(), "step": self._step(), "role": spec.name, "error": error}
        with contextlib.suppress(OSError):
            append_rows(self.folder.restarts, [row])
        count = f"Restart {self.restarts} of {self.config.faults.max_restarts}"
        if spec.kind == "rollout" and self.queue is not None:
            self.display.say(f"{error}\n{count}: its responses go on from their last chunks.")
            self.fleet.kill([spec.name])
            self.queue.send(m.Evict(spec.name, spec.attempt))
            self._start(spec.kind, spec.index)
        else:
            self._end_roles()
            self._start_queue()
            self.display.say(f"{error}\n{count}: the run goes back to step {self._step()}.")

    def _give_up_if_hopeless(self, fault: Fault, error: str) -> None:
        self.first_error = self.first_error or error
        if fault.fatal:
            raise RunError(error)
        if self.stopping:
            raise RunError(f"The run could not checkpoint as it stopped, because {error}")
        if self.restarts == self.config.faults.max_restarts:
            first = f"The first error: {self.first_error}\nThe last: " if self.restarts else ""
            raise RunError(f"{first}{error}\nfaults.max_restarts={self.restarts} is used up.")

    def _explain_stall(self) -> str:
        counts = ", ".join(f"{n} {state}" for state, n in self.queue_details["groups"].items())
        lines = [f"The run stalled: no progress for faults.stall_s={self.config.faults.stall_s:g}."]
        lines += [f"  {name} is {member.doing}" for name, member in self.fleet.members.items()]
        lines.append(f"Groups: {counts}.")
        stacks = self.fleet.stacks()
        for name, stack in stacks.items():
            main_thread = stack.strip().split("\n\n")[-1].splitlines()[1:]
            lines += [f"The stack of {name}, innermost first:", *main_thread[:STACK_LINES_SHOWN]]
        path = self.folder.logs / "stall.txt"
        with contextlib.suppress(OSError):
            path.write_text("\n".join(f"=== {name}\n{stack}" for name, stack in stacks.items()))
            lines.append(f"Every thread's stack is in {path}")
        return "\n".join(lines)

    def _step(self) -> int:
        return self.queue_details.get("step", self.resume_step or 0)

    def _write_status(self, state: str) -> None:
        status = {
            "state": state,
            "step": self._step(),
            "steps": self.config.run.steps,
            "restarts": self.restarts,
            "groups": self.queue_details.get("groups", {}),
            "refused": self.queue_details.get("refused", {}),
            "pid": os.getpid(),
            "roles": self.fleet.describe(),
        }
        self.status_written_at = time.monotonic()
        with contextlib.suppress(OSError):  # a full disk is the roles' to report
            write_atomically(self.folder.status, json.dumps(status).encode(), durable=False)
