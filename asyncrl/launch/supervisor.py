"""The driver's loop: start the roles, restart what dies, and end the run or say why it failed."""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

from asyncrl.config import Config, dump_config
from asyncrl.config.live import LiveSettings
from asyncrl.errors import RunError
from asyncrl.launch import requests
from asyncrl.launch.fleet import Fault, Fleet
from asyncrl.launch.launcher import Launcher
from asyncrl.launch.stall import explain_stall
from asyncrl.queue.workload import Trial
from asyncrl.records import changes, checkpoints
from asyncrl.records.files import append_rows, write_atomically
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.display import Display
from asyncrl.role import ModelFacts, RoleSpec, role_name
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

STATUS_EVERY_S = 0.25
SHARED_MEMORY = Path("/dev/shm")
MODULES = {
    "queue": "asyncrl.queue.server",
    "rollout": "asyncrl.rollout.main",
    "learner": "asyncrl.learner.main",
    "weights": "asyncrl.weights.file_publisher",
}


def new_staging_dir() -> Path:
    return SHARED_MEMORY / f"asyncrl-{secrets.token_hex(8)}"


class Supervisor:
    def __init__(
        self,
        config: Config,
        model: ModelFacts,
        folder: RunFolder,
        launcher: Launcher,
        display: Display,
        stop_signal: threading.Event,
        trial: Trial | None,
    ) -> None:
        self.config, self.model, self.folder = config, model, folder
        self.config_at_start = config
        self.trial = trial
        self.launcher = launcher
        self.display = display
        self.stop_signal = stop_signal
        self.key = folder.key.read_bytes()
        self.fleet = Fleet(launcher, self.key, config.faults, display.show)
        self.queue: Connection | None = None
        self.queue_details: dict[str, Any] = {}
        self.resume_step: int | None = None
        self.unscored: list[int] = []
        self.restarts = 0
        self.attempt = 0
        self.reserved = config.rollout.replicas
        self.news: list[m.Message] = []  # that the queue has yet to be told
        self.first_error: str | None = None
        self.stopping = False
        self.status_written_at = 0.0

    def run(self) -> bool:
        """True if the run finished, and False if it was stopped. Raises if it failed."""
        outcome = "failed"
        try:
            self.launcher.reserve(self.reserved)
            self._start_queue()
            while not self._is_over():
                self._tick()
            beat = self.fleet.members["queue"].beat
            was_too_late = beat is not None and beat.details.get("finished")
            outcome = "stopped" if self.stopping and not was_too_late else "finished"
        finally:
            self._end_roles()
            self.fleet.listener.close(flush=False)
            self._write_status(outcome)
        return outcome == "finished"

    def _is_over(self) -> bool:
        if self.fleet.members["queue"].process.exit_code == 0:
            self.fleet.listen()  # for its last reports
            return True
        if self.trial and self._step() >= self.trial.steps and not self.stopping:
            return self.folder.metrics.read_bytes().count(b"\n") >= self.trial.steps
        return self.stopping and self.queue is None  # nothing has run yet

    def _tick(self) -> None:
        self.fleet.listen()
        if beat := self.fleet.members["queue"].beat:
            self.queue_details = beat.details
        if self.queue is None and self.fleet.members["queue"].ready:
            self.queue = Connection(self.queue_details["address"], self.key)
            for rank in range(self.config.learner_ranks):
                self._start("learner", rank)
            if not self.config.learner_ranks:
                self._start("weights", 0)
        if self.queue is not None and not self.stopping:
            while self.news:
                self.queue.send(self.news.pop(0))
            self._match_replicas(self.queue)
        if not self.stopping and self._is_asked_to_stop():
            self.stopping = True
            self.display.say("Stopping: saving a checkpoint. Ctrl-C again exits at once.")
            if self.queue is not None:
                self.queue.send(m.Halt())
        if fault := self.fleet.first_fault():
            self._recover(fault)
        elif self.fleet.is_stalled():
            stall_s, groups = self.config.faults.stall_s, self.queue_details["groups"]
            stacks_file = self.folder.logs / "stall.txt"
            raise RunError(explain_stall(self.fleet, stall_s, groups, stacks_file))
        if time.monotonic() - self.status_written_at > STATUS_EVERY_S:
            requests.answer_all(self.folder, self._change)
            self._write_status("stopping" if self.stopping else "running")

    def _is_asked_to_stop(self) -> bool:
        by_role = any(x.beat and x.beat.wants_stop for x in self.fleet.members.values())
        return by_role or self.stop_signal.is_set() or self.folder.stop_request.exists()

    def _start_queue(self) -> None:
        """The queue takes the folder back to the checkpoint, and the others follow once it's up."""
        self.resume_step = checkpoints.latest_step(self.folder)
        self.unscored = checkpoints.unscored_versions(self.folder, self.config, self.resume_step)
        self.queue_details = {}
        self._start("queue", 0)

    def _start(self, kind: str, index: int) -> None:
        nodes = self.launcher.nodes_per_replica if kind == "rollout" else 1
        team = role_name(kind, index) if kind == "rollout" else kind
        staging = new_staging_dir()
        modules = MODULES | (self.trial.modules if self.trial else {})
        for node in range(nodes):
            spec = RoleSpec(
                kind=kind,
                module=modules[kind],
                index=index,
                attempt=self.attempt,
                settings=self.config.model_dump(mode="json"),
                run_dir=str(self.folder.root),
                staging_dir=str(staging),
                model=self.model,
                resume_step=self.resume_step,
                unscored=self.unscored,
                mode=self.config.mode,
                driver=self.fleet.listener.address,
                queue=self.queue_details.get("address", ""),
                rendezvous=str(self.folder.live / f"{team}-{self.attempt}"),
                ip=self.launcher.ip,
                node=node,
                nodes=nodes,
            )
            self.fleet.start(spec)

    def _change(self, values: dict[str, Any]) -> None:
        wanted = changes.changed(self.config, values)
        if "rollout.replicas" in values:
            self._resize(wanted.rollout.replicas)
        self.config = wanted.freeze()
        self.news.append(m.Retune(LiveSettings.of(wanted)))
        for key, value in values.items():
            self.display.say(f"{key} is now {value}.")
        changes.record(self.folder, self._step(), values, self.config_at_start)
        write_atomically(self.folder.config, dump_config(self.config).encode())

    def _resize(self, replicas: int) -> None:
        if replicas > self.reserved:
            self.launcher.reserve(replicas)
            self.reserved = replicas
        self.attempt += 1  # so that a new replica that fails is no mistake in the first set-up

    def _match_replicas(self, queue: Connection) -> None:
        """End the replicas that the queue has drained, and start those that are missing."""
        wanted = self.config.rollout.replicas
        evicted = self.queue_details["evicted"]
        for index, names in self.fleet.replicas().items():
            leader = self.fleet.members[names[0]]
            is_drained = evicted.get(names[0], -1) >= leader.spec.attempt
            if is_drained or (index >= wanted and not leader.ready):
                self._evict(index, queue)
        running = self.fleet.replicas()
        for index in range(wanted):
            if index not in running:
                self._start("rollout", index)
        in_use = max(self.fleet.replicas()) + 1
        if in_use < self.reserved:
            self.launcher.reserve(in_use)
            self.reserved = in_use

    def _evict(self, replica: int, queue: Connection) -> None:
        names = self.fleet.replicas()[replica]
        queue.send(m.Evict(names[0], self.fleet.members[names[0]].spec.attempt))
        self.fleet.kill(names)
        self.attempt += 1

    def _end_roles(self) -> None:
        self.fleet.kill(list(self.fleet.members))
        if self.queue is not None:
            self.queue.close(flush=False)
            self.queue = None

    def _recover(self, fault: Fault) -> None:
        spec = fault.member.spec
        if self.stopping and spec.kind == "rollout":
            self.fleet.kill(self.fleet.replicas()[spec.index])  # the checkpoint does not need it
            return
        error = f"{spec.name} {fault.reason}"
        self._give_up_if_hopeless(fault, f"{error}\nIts log is {self.folder.logs / spec.name}.log")
        self.restarts += 1
        self.attempt += 1
        row = {"time": time.time(), "step": self._step(), "role": spec.name, "error": error}
        with contextlib.suppress(OSError):
            append_rows(self.folder.restarts, [row])
        count = f"Restart {self.restarts} of {self.config.faults.max_restarts}"
        if spec.kind == "rollout" and self.queue is not None:
            self.display.say(f"{error}\n{count}: its responses go on from their last chunks.")
            for index in self.fleet.replicas_lost_with(fault.member):
                self._evict(index, self.queue)
            self._match_replicas(self.queue)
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

    def _step(self) -> int:
        return self.queue_details.get("step", self.resume_step or 0)

    def _write_status(self, state: str) -> None:
        status = {
            "state": state,
            "step": self._step(),
            "steps": self.config.run.steps,
            "restarts": self.restarts,
            "replicas": self.config.rollout.replicas,
            "groups": self.queue_details.get("groups", {}),
            "refused": self.queue_details.get("refused", {}),
            "asked_to_stop": self.folder.stop_request.exists(),
            "time": time.time(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "roles": self.fleet.describe(),
        }
        self.status_written_at = time.monotonic()
        with contextlib.suppress(OSError):  # a full disk is the roles' to report
            write_atomically(self.folder.status, json.dumps(status).encode(), durable=False)
