"""This module submits, finds and cancels a run's Slurm job, and keeps the job's record."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from asyncrl.config import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.slurm.script import memory_requests, sbatch_script
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import RunFolder

ANSWER_S = 60


@dataclass
class SlurmJob:
    """This record of a run's latest job lies in the run's folder, where it outlasts a requeue."""

    id: str
    name: str  # needed too, because Slurm uses its ids again
    planned_requeues: int = 0  # requeues at the time limit or on preemption, with steps made
    replicas: int | None = None  # the count at the last requeue, which `asyncrl set` may change


def read_job(folder: RunFolder) -> SlurmJob | None:
    """Return the run's latest job. In a copy of a run, the original's job does not count."""
    try:
        record = json.loads(folder.job.read_text())
    except FileNotFoundError:
        return None
    root = Path(record.pop("root")) if "root" in record else folder.last_root()
    return None if folder.is_copy_of(root) else SlurmJob(**record)


def write_job(folder: RunFolder, job: SlurmJob) -> None:
    record = asdict(job) | {"root": str(folder.root.resolve())}
    write_atomically(folder.job, json.dumps(record).encode())


def active_job(folder: RunFolder, or_ending: bool = False) -> SlurmJob | None:
    """Return the run's job if it waits in Slurm's queue or holds nodes.

    With `or_ending`, a job that is ending counts too, since it may yet be requeued.
    """
    job = read_job(folder)
    if job is None or shutil.which("squeue") is None:
        return None
    # The job is asked for by name: --jobs is an error once Slurm has forgotten it.
    listed = _call("squeue", "--noheader", "--me", f"--name={job.name}", "--format=%i %T")
    states = dict(line.split() for line in listed.splitlines())
    return job if job.id in states and (or_ending or states[job.id] != "COMPLETING") else None


def submit(folder: RunFolder, config: Config, task: str, host_memory: int | None) -> str:
    """Submit a job and return its id. If Slurm refuses its request for memory, try a looser one."""
    refusals: list[str] = []
    for memory in memory_requests(config, host_memory):
        write_atomically(folder.job_script, sbatch_script(config, task, memory).encode())
        try:
            number = _call("sbatch", "--parsable", str(folder.job_script)).strip().partition(";")[0]
        except RunError as error:
            refusals.append(str(error))
            if re.search(r"--mem|memory", str(error), re.IGNORECASE):
                continue
            break
        if refusals:
            instead = "asks for all of each node's" if memory == "0" else "takes the default"
            warning = f"Slurm refused the request for host memory, so the job {instead}."
            print(f"warning: {warning} It said: {refusals[0]}", file=sys.stderr)
        return number
    raise ConfigError(f"{refusals[-1]}\nThe script is {folder.job_script}")


def first_node(job: SlurmJob) -> str | None:
    """Return the node that runs the job's script.

    Slurm remembers it for some minutes after the job's end.
    """
    found = re.search(r"\bBatchHost=(\S+)", _call("scontrol", "show", "job", job.id))
    return found[1] if found else None


def cancel(job: SlurmJob) -> None:
    _call("scancel", job.id)


def _call(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=ANSWER_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"Cannot run Slurm's {command[0]}: {error}") from None
    if result.returncode:
        raise RunError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
