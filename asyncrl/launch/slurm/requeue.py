"""A job's driver decides here whether the job asks for another allocation, or fails for good.

A requeue is planned if the run saved new steps at its time limit or on preemption. Only the other
requeues count against `slurm.max_requeues`.
"""

import os

from asyncrl.config import Config
from asyncrl.errors import RunError
from asyncrl.launch.slurm.job import SlurmJob, read_job, write_job
from asyncrl.records.folder import RunFolder


def take_up_job(folder: RunFolder, config: Config) -> SlurmJob:
    """Return the record of the job that this process runs in, and write one if the job is new.

    Raises RunError if the job has been requeued too often.
    """
    job, requeues = read_job(folder), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if job is None or job.id != os.environ["SLURM_JOB_ID"]:
        job = SlurmJob(os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_NAME"])
        write_job(folder, job)
    if requeues - job.planned_requeues > config.slurm.max_requeues:
        raise RunError(
            f"The job was requeued {requeues - job.planned_requeues} times after a dead node or "
            f"with no step made, and slurm.max_requeues={config.slurm.max_requeues}."
        )
    return job


def prepare_requeue(folder: RunFolder, job: SlurmJob, first_step: int) -> bool:
    """Return whether the run that has just ended needs a requeue, and if so update the record.

    It needs one if a signal stopped it, and not `asyncrl stop`. `first_step` is the step from
    which this allocation started.
    """
    status = folder.read_status()
    if not status or status["state"] != "stopped" or status["asked_to_stop"]:
        return False
    job.planned_requeues += status["step"] > first_step
    job.replicas = status["replicas"]
    write_job(folder, job)
    return True
