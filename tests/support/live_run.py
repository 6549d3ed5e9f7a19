"""Start `asyncrl train` as a user would, watch it, and find what it leaves behind."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

MARK = "ASYNCRL_RUN_MARK"  # inherited by every process of one run, and by no other


class LiveRun:
    def __init__(
        self,
        folder: Path,
        overrides: list[str],
        environment: dict[str, str] | None = None,
        log_folder: Path | None = None,
        is_piped: bool = False,  # as in `asyncrl train | tee log`
        verb: str = "train",
    ) -> None:
        self.folder = folder
        self._mark = secrets.token_hex(8)
        self._log = (log_folder or folder.parent) / f"{self._mark}.out"
        self._shared_before = set(Path("/dev/shm").iterdir())
        command = [sys.executable, "-m", "asyncrl", verb, *overrides]
        with self._log.open("wb") as log:
            self.reader = None
            if is_piped:
                self.reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
            self.driver = subprocess.Popen(
                [*command, f"run.dir={folder}"],
                env=os.environ | (environment or {}) | {MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=self.reader.stdin if self.reader else log,
                stderr=subprocess.STDOUT,
            )
        if self.reader:
            self.reader.stdin.close()

    def close_pipe(self) -> None:
        self.reader.kill()
        self.reader.wait()

    @property
    def output(self) -> str:
        return self._log.read_text()

    def status(self) -> dict[str, Any]:
        """Empty until this driver has written one."""
        with contextlib.suppress(FileNotFoundError):
            status = json.loads((self.folder / "status.json").read_text())
            if status["pid"] == self.driver.pid:
                return status
        return {"step": -1, "restarts": 0, "roles": [], "state": "starting"}

    def pid(self, role: str) -> int | None:
        return {entry["name"]: entry["pid"] for entry in self.status()["roles"]}.get(role)

    def all_ready(self) -> bool:
        roles = self.status()["roles"]
        return len(roles) > 1 and all(role["ready"] for role in roles)

    def wait_until(self, condition: Callable[[], Any], timeout_s: float = 240) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if self.driver.poll() is not None and not condition():
                raise RuntimeError(f"The run ended with {self.driver.returncode}:\n{self.output}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"Still waiting. The run said:\n{self.output[-3000:]}")
            time.sleep(0.01)

    def wait_for_step(self, step: int) -> None:
        self.wait_until(lambda: self.status()["step"] >= step and self.all_ready())

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark:
                    found.append(process)
        return found

    def leftovers(self, grace_s: float = 10) -> list[str]:
        """Processes and shared-memory files that are still there after the driver has ended."""
        deadline = time.monotonic() + grace_s
        while True:
            shared = set(Path("/dev/shm").iterdir()) - self._shared_before
            left = [str(thing) for thing in [*self.processes(), *shared]]
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(0.1)

    def kill(self) -> None:
        """The run's own clean-up takes care of the rest."""
        self.driver.kill()
        self.driver.wait()
