"""The local launcher: each role is a subprocess, in a process group of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from asyncrl.config import Config
from asyncrl.launch import janitor
from asyncrl.launch.placement import environment_of
from asyncrl.launch.signals import DUMP_STACKS
from asyncrl.role import RoleSpec
from asyncrl.store.folder import RunFolder

SHARED_MEMORY = Path("/dev/shm")
EXIT_WAIT_S = 30


class LocalLauncher:
    def __init__(self, config: Config, folder: RunFolder, lock: BinaryIO) -> None:
        self._config = config
        self._folder = folder
        parent = SHARED_MEMORY if SHARED_MEMORY.is_dir() else None
        self.staging = Path(tempfile.mkdtemp(prefix="asyncrl-", dir=parent))
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", janitor.__file__, self.staging, folder.live],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],  # the folder stays locked until nothing can write to it
            start_new_session=True,
        )

    def start(self, spec: RoleSpec) -> subprocess.Popen[bytes]:
        with (self._folder.logs / f"{spec.name}.log").open("ab") as log:
            # -P, or a user's file named queue.py or random.py could be imported by mistake.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "asyncrl.launch.entry", spec.name],
                env=environment_of(self._config, spec.kind, spec.index),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches only the driver
            )
        # In this order: a role that the janitor does not know of exits for want of its spec.
        self._tell_janitor(f"+{process.pid}")
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin as stdin:
            stdin.write(msgspec.json.encode(spec))
        return process

    def kill(self, processes: list[subprocess.Popen[bytes]]) -> None:
        """End these roles, and whatever they started."""
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_WAIT_S)
            self._tell_janitor(f"-{process.pid}")

    def is_working(self, process: subprocess.Popen[bytes]) -> bool:
        """Computing or reading from a disk, as in an import that holds up the heartbeat."""
        with contextlib.suppress(psutil.NoSuchProcess):
            status = psutil.Process(process.pid).status()
            return status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return False

    def stacks(self, processes: dict[str, subprocess.Popen[bytes]]) -> dict[str, str]:
        for process in processes.values():
            process.send_signal(DUMP_STACKS)
        time.sleep(0.5)
        files = {name: self.staging / f"{name}.stacks" for name in processes}
        return {name: file.read_text() if file.exists() else "" for name, file in files.items()}

    def close(self) -> None:
        assert self._janitor.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._janitor.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._janitor.wait(EXIT_WAIT_S)

    def _tell_janitor(self, line: str) -> None:
        assert self._janitor.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{line}\n".encode())
            self._janitor.stdin.flush()
