"""The janitor cleans up after a process, however that ends, SIGKILL included.

The owner writes `+X` and `-X` lines to it, where X is a session leader's id or a folder, as JSON.
When the owner's end of the pipe closes, the sessions that are left are killed and the folders
are removed. This file also runs as the janitor's own program, so it imports nothing of asyncrl.
"""

import contextlib
import glob
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

EXIT_WAIT_S = 30
MARK = "ASYNCRL_STAGING_DIR"  # whatever a role starts inherits this variable from it
KILL_ROUNDS = 10


class Janitor:
    """The owner starts its janitor through this class, and tells it what to clean up."""

    def __init__(self, lock: BinaryIO | None = None) -> None:
        """Start the janitor. It keeps `lock` open, and so held, until all is cleaned up."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[lock.fileno()] if lock else [],
            start_new_session=True,
        )
        self._process.wait()  # the process has forked, and its child does the work

    def watch(self, group_or_folder: int | str) -> None:
        """Have this leader's session killed, or this folder removed, when the owner ends."""
        self._tell(f"+{json.dumps(group_or_folder)}\n")

    def forget(self, group_or_folder: int | str) -> None:
        """Take back a `watch`."""
        self._tell(f"-{json.dumps(group_or_folder)}\n")

    def close(self) -> None:
        """Have the janitor clean up now, and wait until it has."""
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.close()
        with self._process.stdout as closes_at_exit:
            select.select([closes_at_exit], [], [], EXIT_WAIT_S)

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode())


def kill_offspring(leaders: Collection[int], folders: Collection[str]) -> None:
    """Kill the leaders' sessions, and any process that left one but has a folder as its `MARK`."""
    for leader in leaders:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
    marks = {os.fsencode(f"{MARK}={folder}") for folder in folders}
    killed: set[int] = set()
    for _ in range(KILL_ROUNDS):  # a process may have started another in the meantime
        others = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - killed
        doomed = {pid for pid in others if _is_offspring(pid, leaders, marks)}
        if not doomed:
            return
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= doomed


def _is_offspring(pid: int, leaders: Collection[int], marks: set[bytes]) -> bool:
    try:
        if os.getsid(pid) in leaders:
            return True
        return not marks.isdisjoint(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
    except OSError:  # the process has ended, or is another user's
        return False


def remove(folder: str) -> None:
    """Remove a folder, and the shared-memory segments that an SGLang server has named after it."""
    shutil.rmtree(folder, ignore_errors=True)
    for segment in glob.glob(glob.escape(folder) + ".segment_*"):
        with contextlib.suppress(OSError):
            os.unlink(segment)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():
        return  # Ray and Slurm kill a process's descendants, so the janitor must not be one
    watched = set()
    for line in sys.stdin:
        if line.startswith("+"):
            watched.add(json.loads(line[1:]))
        else:
            watched.discard(json.loads(line[1:]))
    groups = {entry for entry in watched if isinstance(entry, int)}
    if groups:
        kill_offspring(groups, watched - groups)
        time.sleep(0.3)  # a killed process may still finish creating a file
    for folder in watched - groups:
        remove(folder)


if __name__ == "__main__":
    main()
