"""The peak memory of a process and all that it starts."""

import contextlib
import re
import shutil
import subprocess
import time
from pathlib import Path

import psutil

INTERVAL_S = 0.5


def run_watched(command: list, environment: dict[str, str]) -> int:
    """Runs it to its end. Returns the peak of the processes' PSS and their files in /dev/shm."""
    shared_before, peak = shutil.disk_usage("/dev/shm").used, 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            own = sum(_pss_without_shared(each.pid) for each in [root, *root.children(True)])
            peak = max(peak, own + shutil.disk_usage("/dev/shm").used - shared_before)
            time.sleep(INTERVAL_S)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def _pss_without_shared(pid: int) -> int:
    """PSS would count a file in shared memory only while it is mapped."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|File): +(\d+)", text)))
    return 0
