"""The driver's loop: it listens to the roles, and carries out what the supervisor decides."""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.config import Config, dump_config
from asyncrl.config.live import LiveSettings
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch import orders, requests
from asyncrl.launch.fleet import Fleet, RoleId
from asyncrl.launch.launcher import Launcher
from asyncrl.launch.stall import explain_stall, save_stacks
from asyncrl.launch.supervisor import Supervisor
from asyncrl.records import changes, checkpoints
from asyncrl.records.files import append_rows, write_atomically
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.display import Display
from asyncrl.role import ModelFacts, RoleSpec
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection, Listener
from asyncrl.wire.status import role_name

TICK_S = 0.05
STATUS_EVERY_S = 0.25
SHARED_MEMORY = Path("/dev/shm")


class Program(NamedTuple):
    """What one kind of role runs: the `main` of this module, with `RoleSpec.argument` set."""

    module: str
    argument: Any = None


PROGRAMS = {
    "queue": Program("asyncrl.queue.server"),
    "rollout": Program("asyncrl.rollout.main"),
    "teacher": Program("asyncrl.rollout.teacher.main"),
    "learner": Program("asyncrl.learner.main"),
    "weights": Program("asyncrl.weights.file_publisher"),
}


def new_staging_dir() -> Path:
    return SHARED_MEMORY / f"asyncrl-{secrets.token_hex(8)}"


def listen(
    fleet: Fleet,
    listener: Listener,
    launcher: Launcher,
    on_report: Callable[[str, dict[str, Any]], None],
) -> None:
    """Wait a moment for the roles' messages, and tell the fleet of those and of the processes."""
    signs_of_life = []
    for _, message in listener.receive(TICK_S):
        if isinstance(message, m.Report):
            on_report(message.kind, message.row)
        elif isinstance(message, m.Heartbeat | m.Failed):
            signs_of_life.append(message)
    fleet.observe(time.monotonic(), launcher.states(), signs_of_life)


def _described(error: BaseException) -> str:
    if isinstance(error, RunError | ConfigError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted before it had saved."
    return f"The driver failed: {''.join(traceback.format_exception(error, limit=-6)).strip()}"


class Driver:
    """The driver owns the sockets, the launcher and the status file of a live run."""

    def __init__(
        self,
        config: Config,
        model: ModelFacts,
        folder: RunFolder,
        launcher: Launcher,
        display: Display,
        programs: Mapping[str, Program],  # by kind of role
    ) -> None:
        self._config_at_start = config
        self._config = config  # includes the user's live changes, for config.yaml and new roles
        self._model, self._folder, self._launcher = model, folder, launcher
        self._display, self._programs = display, programs
        self._key = folder.key.read_bytes()
        self._listener = Listener(self._key, launcher.ip)
        self._queue: Connection | None = None
        self._fleet = Fleet(config.faults, launcher.exit_delay_s)
        self._supervisor = Supervisor(
            config,
            self._fleet,
            launcher.nodes_per_replica,
            folder.logs,
            lambda: checkpoints.latest_step(folder),
        )
        self._started: set[str] = set()
        self._unscored: list[int] = []
        self._status_written_at = 0.0
        self._error: str | None = None  # the error with which the run has failed

    def run(self, stop_signal: threading.Event) -> bool:
        """Return True if the run finished, and False if it was stopped. Raise if it failed."""
        supervisor, outcome = self._supervisor, None
        try:
            self._carry_out(supervisor.begin())
            try:
                self._supervise(stop_signal)
            except Exception as error:
                if supervisor.failure is not None or supervisor.stopping:
                    raise
                self._carry_out(supervisor.fail(_described(error)))
                self._supervise(stop_signal)  # this raises once the run has saved
            self._listen()  # collects the queue's last reports and status
            outcome = supervisor.outcome
        except BaseException as error:
            self._error = _described(error)
            raise
        finally:
            supervisor.end()
            self._kill(list(self._started))
            self._listener.close(flush=False)
            self._write_status(outcome or "failed")
        return outcome == "finished"

    def _supervise(self, stop_signal: threading.Event) -> None:
        supervisor = self._supervisor
        while supervisor.outcome is None:
            self._listen()
            is_asked_to_stop = stop_signal.is_set() or self._folder.stop_request.exists()
            self._carry_out(supervisor.decide(is_asked_to_stop or self._display.has_lost_reader))
            if time.monotonic() - self._status_written_at > STATUS_EVERY_S:
                requests.answer_all(self._folder, self._change)
                self._write_status("stopping" if supervisor.stopping else "running")

    def _listen(self) -> None:
        listen(self._fleet, self._listener, self._launcher, self._display.show)

    def _carry_out(self, decided: list[orders.Order]) -> None:
        for order in decided:
            match order:
                case orders.StartRoles(roles):
                    self._start(roles)
                case orders.KillRoles(names):
                    self._kill(names)
                case orders.ReserveReplicas(replicas):
                    self._launcher.reserve(replicas)
                case orders.TellQueue(message):
                    self._tell_queue(message)
                case orders.Say(text):
                    self._display.say(text)
                case orders.RecordRestart():
                    with contextlib.suppress(OSError):
                        append_rows(
                            self._folder.restarts, [{"time": time.time()} | order._asdict()]
                        )
                case orders.FailRun(error):
                    raise RunError(error)
                case orders.ExplainStall(groups):
                    stacks, file = self._launcher.stacks(), self._folder.logs / "stall.txt"
                    stall_s = self._config.faults.stall_s
                    error = explain_stall(self._fleet, stall_s, groups, stacks, file)
                    self._carry_out(self._supervisor.fail(error))
                case orders.SaveStacks(file):
                    save_stacks(self._launcher.stacks(), file)

    def _start(self, roles: list[RoleId]) -> None:
        kind, number, attempt, _ = roles[0]
        queue, resume_step = self._supervisor.queue, self._supervisor.resume_step
        if kind == "queue":
            self._unscored = checkpoints.unscored_versions(self._folder, self._config, resume_step)
        team = role_name(kind, number) if kind == "rollout" else kind
        staging = new_staging_dir()
        for role in roles:
            spec = RoleSpec(
                kind=kind,
                module=self._programs[kind].module,
                argument=self._programs[kind].argument,
                index=number,
                attempt=attempt,
                settings=self._config.model_dump(mode="json"),
                run_dir=str(self._folder.root),
                staging_dir=str(staging),
                model=self._model,
                resume_step=resume_step,
                unscored=self._unscored,
                mode=self._config.mode,
                driver=self._listener.address,
                queue=queue.address if queue else "",
                rendezvous=str(self._folder.live / f"{team}-{attempt}"),
                ip=self._launcher.ip,
                node=role.node,
                nodes=len(roles),
            )
            self._launcher.start(spec)
            self._started.add(spec.name)

    def _kill(self, names: list[str]) -> None:
        self._started -= set(names)
        self._launcher.kill(names)
        for name in [name for name in names if name.startswith("teacher")]:
            with contextlib.suppress(OSError):  # Another program may take the server's port now.
                self._folder.address_of(name).unlink()
        if "queue" in names and self._queue is not None:
            self._queue.close(flush=False)
            self._queue = None

    def _tell_queue(self, message: m.Message) -> None:
        assert self._supervisor.queue is not None
        self._queue = self._queue or Connection(self._supervisor.queue.address, self._key)
        self._queue.send(message)

    def _change(self, values: dict[str, Any]) -> None:
        """Apply a request of `asyncrl set`, or raise `ConfigError` and change nothing."""
        config = changes.changed(self._config, values).freeze()
        if config.replicas > self._supervisor.reserved:
            self._launcher.reserve(config.replicas)
        self._config = config
        self._supervisor.retune(LiveSettings.of(config))
        for key, value in values.items():
            self._display.say(f"{key} is now {value}.")
        changes.record(self._folder, self._supervisor.step, values, self._config_at_start)
        write_atomically(self._folder.config, dump_config(config).encode())

    def _write_status(self, state: str) -> None:
        supervisor, queue = self._supervisor, self._supervisor.queue
        status = {
            "state": state,
            "step": supervisor.step,
            "steps": self._config.run.steps,
            "restarts": supervisor.restarts,
            "replicas": supervisor.wanted.replicas,
            "given_up": [role_name("rollout", number) for number in supervisor.given_up],
            "error": self._error,
            "groups": queue.groups if queue else {},
            "refused": queue.refused if queue else {},
            "asked_to_stop": self._folder.stop_request.exists(),
            "time": time.time(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "roles": self._fleet.describe(),
        }
        self._status_written_at = time.monotonic()
        with contextlib.suppress(OSError):  # the roles report a full disk themselves
            write_atomically(self._folder.status, json.dumps(status).encode(), durable=False)
