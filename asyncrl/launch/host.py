"""The roles on one machine: each is a subprocess, in a session of its own."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil

from asyncrl.launch.fleet import ProcessState
from asyncrl.launch.janitor import EXIT_WAIT_S, MARK, Janitor, kill_offspring, remove
from asyncrl.launch.signals import DUMP_STACKS
from asyncrl.records.folder import RunFolder
from asyncrl.role import RoleSpec


class Host:
    """Starts, watches and ends the roles of one machine."""

    def __init__(self, janitor: Janitor) -> None:
        self.specs: dict[str, RoleSpec] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._janitor = janitor

    def start(self, spec: RoleSpec, environment: dict[str, str]) -> None:
        self._janitor.watch(spec.staging_dir)
        Path(spec.staging_dir).mkdir(mode=0o700)
        with (RunFolder(spec.run_dir).logs / f"{spec.name}.log").open("ab") as log:
            # -P, or a user's file named queue.py or random.py could be imported by mistake.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "asyncrl.launch.entry", spec.name],
                env=environment | {MARK: spec.staging_dir},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches only the driver
            )
        self.specs[spec.name], self._processes[spec.name] = spec, process
        # In this order: a role that the janitor does not know of exits for want of its spec.
        self._janitor.watch(process.pid)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin as stdin:
            stdin.write(msgspec.json.encode(spec))

    def state(self, name: str) -> ProcessState:
        process, working = self._processes[name], False
        if process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                status = psutil.Process(process.pid).status()
                working = status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return ProcessState(socket.gethostname(), process.pid, process.returncode, working)

    def kill(self, names: list[str]) -> None:
        """End these roles and whatever they started, and free their shared memory."""
        if names:
            leaders = [self._processes[name].pid for name in names]
            kill_offspring(leaders, [self.specs[name].staging_dir for name in names])
        for name in names:
            process, spec = self._processes.pop(name), self.specs.pop(name)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_WAIT_S)
            self._janitor.forget(process.pid)
            remove(spec.staging_dir)
            if not Path(spec.staging_dir).exists():
                self._janitor.forget(spec.staging_dir)

    def stacks(self) -> dict[str, str]:
        for process in self._processes.values():
            process.send_signal(DUMP_STACKS)
        time.sleep(0.5)
        files = {name: spec.stacks_file for name, spec in self.specs.items()}
        return {name: file.read_text() if file.exists() else "" for name, file in files.items()}
