"""The peak memory of a process and all that it starts."""

import contextlib
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

INTERVAL_S = 0.5


class Peak(NamedTuple):
    pss: int
    with_files: int  # in /dev/shm, which PSS counts only while they are mapped


def run_watched(command: list, environment: dict[str, str]) -> Peak:
    """Runs it to its end."""
    files_before, peak = shutil.disk_usage("/dev/shm").used, Peak(0, 0)
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            text = "".join(_rollup(each.pid) for each in [root, *root.children(recursive=True)])
            pss, files = _sum("Pss", text), shutil.disk_usage("/dev/shm").used - files_before
            with_files = pss - _sum("Pss_Shmem", text) + files
            peak = Peak(max(peak.pss, pss), max(peak.with_files, with_files))
            time.sleep(INTERVAL_S)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def _rollup(pid: int) -> str:
    with contextlib.suppress(OSError):  # it has just ended
        return Path(f"/proc/{pid}/smaps_rollup").read_text()
    return ""


def _sum(name: str, text: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^{name}: +(\d+)", text, re.MULTILINE)))
