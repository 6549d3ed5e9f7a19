"""A run's Slurm job, as seen from a login node, and the count of its requeues."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass

from asyncrl.config import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.slurm.script import sbatch_script
from asyncrl.store.files import write_atomically
from asyncrl.store.folder import RunFolder

ANSWER_S = 60


@dataclass
class Job:
    id: str
    name: str  # Slurm uses its ids again
    planned_requeues: int = 0  # at the time limit or on preemption, with steps made
    replicas: int | None = None  # at the last of those, since `asyncrl set` may change it


def read_job(folder: RunFolder) -> Job | None:
    with contextlib.suppress(FileNotFoundError):
        return Job(**json.loads(folder.job.read_text()))
    return None


def write_job(folder: RunFolder, job: Job) -> None:
    write_atomically(folder.job, json.dumps(asdict(job)).encode())


def active_job(folder: RunFolder, or_ending: bool = False) -> Job | None:
    """The run's job, if it waits in Slurm's queue or holds nodes. One that ends may be requeued."""
    job = read_job(folder)
    if job is None or shutil.which("squeue") is None:
        return None
    # Not --jobs: that is an error once Slurm has forgotten the job.
    listed = _call("squeue", "--noheader", "--me", f"--name={job.name}", "--format=%i %T")
    states = dict(line.split() for line in listed.splitlines())
    return job if job.id in states and (or_ending or states[job.id] != "COMPLETING") else None


def submit(folder: RunFolder, script: str) -> str:
    """Returns the job's id."""
    write_atomically(folder.job_script, script.encode())
    try:
        return _call("sbatch", "--parsable", str(folder.job_script)).strip().partition(";")[0]
    except RunError as error:
        raise ConfigError(f"{error}\nThe script is {folder.job_script}") from None


def submit_run(folder: RunFolder, config: Config, task: str, host_memory: int | None) -> str:
    """If no node has the estimated memory, the job asks for all that its nodes do have.

    The estimate is an upper one, and some clusters never tell Slurm their nodes' memory.
    """
    script, for_all = sbatch_script(config, task, host_memory), sbatch_script(config, task)
    try:
        return submit(folder, script)
    except ConfigError as error:
        if script == for_all or "Memory specification can not be satisfied" not in str(error):
            raise
    print(
        "warning: Slurm has no nodes with the estimated host memory, so the job asks for all of "
        "each node's. The run may still need more: asyncrl check has the estimate.",
        file=sys.stderr,
    )
    return submit(folder, for_all)


def first_node(job: Job) -> str | None:
    """The one that runs the script. Slurm remembers that for some minutes after the job's end."""
    found = re.search(r"\bBatchHost=(\S+)", _call("scontrol", "show", "job", job.id))
    return found[1] if found else None


def cancel(job: Job) -> None:
    _call("scancel", job.id)


def _call(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=ANSWER_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Cannot run Slurm's {command[0]}: {error}") from None
    if result.returncode:
        raise RunError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
