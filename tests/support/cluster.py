"""The tests' side of slurm_cluster.sh: its login node, its jobs, and what they leave behind."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.conftest import cannot_run

ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|AF_INET6, "(?:::ffff:)?([^"]+)"')
DAEMONS = {"bash", "munged", "slurmctld", "slurmscriptd", "slurmd", "strace"}


def require_namespaces(*programs):
    if missing := [name for name in ("unshare", "ip", *programs) if not shutil.which(name)]:
        cannot_run(f"{', '.join(missing)} is not installed; .ci/run names the packages")
    can_unshare = subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0
    if os.geteuid() != 0 or not can_unshare:
        cannot_run("network namespaces need root")


def addresses_in(trace):
    return {four or six for four, six in ADDRESS.findall(trace)}


def wait_until(condition, explain=lambda: "", timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return result


class Cluster:
    def __init__(self, state):
        require_namespaces("slurmctld", "slurmd", "sbatch", "munged", "strace", "nsenter")
        self.state = state
        namespaces = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = Path(__file__).with_name("slurm_cluster.sh")
        self._process = subprocess.Popen(["unshare", *namespaces, "bash", script, state])
        wait_until(lambda: (state / "started").exists() or self._process.poll() is not None)
        (self._first,) = psutil.Process(self._process.pid).children()
        wait_until(lambda: self.run("sinfo", "-hN", "-o", "%T").stdout.split() == ["idle"] * 3)

    def run(self, *command):
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--pid"]
        environment = os.environ | {"SLURM_CONF": str(self.state / "slurm.conf")}
        words = [*enter, f"--wdns={self.state}", *map(str, command)]
        return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)

    def must(self, *command):
        result = self.run(*command)
        assert result.returncode == 0, result.stderr
        return result.stdout

    @contextlib.contextmanager
    def mounted(self, node, folder, options="rw"):
        """One node has an empty file system of its own in the folder's place."""
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "strace" and f"connects{node[-1]}" in process.cmdline():
                    enter = ["nsenter", f"--target={process.pid}", "--mount", "--pid"]
        subprocess.run([*enter, "mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)
        try:
            yield
        finally:
            subprocess.run([*enter, "umount", "--lazy", folder], check=True)

    def leftovers(self):
        left = list(self.state.glob("shm?/*"))
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                left += [process.cmdline()] if process.name() not in DAEMONS else []
        return left

    def contacted(self):
        return addresses_in("".join(path.read_text() for path in self.state.glob("connects?")))

    def close(self):
        self._process.kill()
        self._process.wait()


class Job:
    def __init__(self, cluster, folder, overrides, command="slurm"):
        self.cluster, self.folder = cluster, folder
        said = cluster.must(*ASYNCRL, command, *overrides, f"run.dir={folder}", "--submit")
        self.id = re.search(r"Submitted job (\d+)", said)[1]

    @property
    def log(self):
        path = self.folder / f"slurm-{self.id}.log"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.cluster.must("scontrol", "show", "job", self.id))[
            1
        ]

    def status(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "status.json").read_text())
        return {"state": "starting", "step": 0, "roles": [], "restarts": 0}

    def hosts(self):
        return {role["name"]: role["host"] for role in self.status()["roles"]}

    def wait_until(self, condition):
        def holds():
            has_ended = self.field("JobState") in ("FAILED", "COMPLETED", "CANCELLED")
            result = condition()
            assert result or not has_ended, self.log[-4000:]
            return result

        return wait_until(holds, lambda: f"{self.status()}\n{self.log[-4000:]}")

    def train_on(self, steps=3):
        self.wait_until(lambda: self.status()["state"] == "running")
        self.wait_until(lambda: all(role["ready"] for role in self.status()["roles"]))
        goal = self.status()["step"] + steps
        self.wait_until(lambda: self.status()["step"] >= goal)

    def start_again_now(self):
        """Slurm holds a requeued job back for two minutes. A little of that must stay: a node
        refuses a job that starts in the second in which its old credential was revoked."""
        self.cluster.must("scontrol", "update", f"jobid={self.id}", "StartTime=now+3seconds")


ASYNCRL = [sys.executable, "-m", "asyncrl"]
