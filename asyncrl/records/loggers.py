"""The driver logs through one process for each logger, so a logger can fail or hang on its own."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from asyncrl.config import Config
from asyncrl.records.folder import RunFolder

BACKLOG = 10_000  # the most rows that may wait for a logger
FLUSH_S = 60


class ProcessWatcher(Protocol):
    """A process watcher kills a process group if the driver dies. The run's janitor is one."""

    def watch(self, group: int, /) -> None: ...


class Logger:
    """A logger passes rows to a process of `sinks`, and never makes the run wait or fail."""

    def __init__(
        self, name: str, folder: RunFolder, janitor: ProcessWatcher, say: Callable[[str], None]
    ) -> None:
        self._name, self._say = name, say
        self._log = folder.logs / f"{name}.log"
        self._has_failed = False
        self._rows: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "asyncrl.records.sinks", name, folder.root],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={"WANDB_ERROR_REPORTING": "false"} | os.environ,
                start_new_session=True,
            )
        janitor.watch(self._process.pid)
        threading.Thread(target=self._feed, name=name, daemon=True).start()

    def log(self, kind: str, row: dict[str, Any]) -> None:
        if self._process.poll() is not None or self._rows.qsize() > BACKLOG:
            self._give_up()
        elif not self._has_failed:
            self._rows.put(json.dumps([kind, row]).encode() + b"\n")

    def close(self) -> None:
        """Wait up to FLUSH_S for the process to write the rows that are left."""
        self._rows.put(b"")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._has_failed else FLUSH_S)
        if self._process.returncode != 0:
            self._give_up()

    def _give_up(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._say(f"Logging to {self._name} failed, which does not affect the run: {self._log}")

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while line := self._rows.get():
                pipe.write(line)
                pipe.flush()


def logger_names(config: Config) -> list[str]:
    """Return the names of the loggers that the settings turn on."""
    wanted = {"wandb": config.log.wandb_project, "tensorboard": config.log.tensorboard}
    return [name for name, is_wanted in wanted.items() if is_wanted]
