"""`asyncrl slurm-task` is the hidden command that a job's script runs on the nodes."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import Settings, config_from
from asyncrl.config import Config
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError
from asyncrl.launch.signals import STOP_SIGNALS
from asyncrl.launch.slurm.requeue import prepare_requeue, take_up_job
from asyncrl.launch.slurm.script import REQUEUE
from asyncrl.records import checkpoints
from asyncrl.records.folder import BenchFolder, RunFolder
from asyncrl.records.rolled_back import RolledBack

TASKS = ("ray", "examine", "train", "sft", "bench", "doctor")
DOCTOR_STOPPED = "The doctor was stopped by a signal. If its time ran out, raise slurm.time."


def slurm_task(
    task: Annotated[
        str,
        typer.Argument(
            help="The task is `ray` or `examine`, which run on every node, or `train`, `sft`, "
            "`bench` or `doctor`, which run on one."
        ),
    ],
    meeting: Annotated[
        Path,
        typer.Argument(
            help="The job's nodes find each other through this private folder, which all of them "
            "must see."
        ),
    ],
    settings: Settings = None,
) -> None:
    """Run one task of a Slurm job. The script from `asyncrl slurm` calls this command.

    The file examples/train.sbatch shows how a script of your own can call it.
    """
    if task not in TASKS or "SLURM_JOB_ID" not in os.environ:
        raise ConfigError(f"slurm-task takes one of {', '.join(TASKS)}, inside a Slurm job.")
    is_doctor = task in ("examine", "doctor")  # a requeue would only start the doctor over
    for number in STOP_SIGNALS:  # until the run takes them over, there is nothing to save
        signal.signal(number, lambda *_: sys.exit(DOCTOR_STOPPED if is_doctor else REQUEUE))
    config = config_from(settings, {}, Mode.SUPERVISED if task == "sft" else Mode.TRAIN)
    config.run.launcher = "ray"
    if config.run.dir is None:
        raise ConfigError("run.dir must be set, so that a requeued job finds its checkpoint.")

    from asyncrl.launch.slurm.nodes import keep_ray_up, wait_for_ray

    if task == "ray":
        keep_ray_up(config, meeting)
        return
    if is_doctor:
        _doctor(task, config, meeting)
        return
    folder = RunFolder(Path(config.run.dir).absolute())
    job = take_up_job(folder, config)
    config.rollout.replicas = job.replicas or config.rollout.replicas
    if task == "bench":
        wait_for_ray(config, meeting)
        _bench(config, BenchFolder(folder.root))
        return
    first_step = checkpoints.latest_step(folder) or 0

    from asyncrl.run import run

    wait_for_ray(config, meeting)
    run(config)
    if prepare_requeue(folder, job, first_step):
        sys.exit(REQUEUE)


def _doctor(task: str, config: Config, meeting: Path) -> None:
    from asyncrl.commands.doctor.job import drive, examine_this_node

    try:
        if task == "examine":
            examine_this_node(config, meeting)
        elif not drive(config, meeting)["ok"]:
            sys.exit(1)
    except KeyboardInterrupt:  # the rehearsal's run took the signal
        sys.exit(DOCTOR_STOPPED)


def _bench(config: Config, folder: BenchFolder) -> None:
    import msgspec

    from asyncrl.commands.bench import BenchOptions, bench
    from asyncrl.commands.bench.show import as_text

    kept = RolledBack(RunFolder(folder.root))
    for run in folder.runs:
        if run.root.exists():  # from before a requeue: a resume would spoil the figures
            run.root.rename(kept.place_for(run.root))
    if kept.path:
        print(f"The benchmark starts over. Its earlier runs were moved to {kept.path}")
    print(
        as_text(bench(config, msgspec.json.decode(folder.request.read_bytes(), type=BenchOptions)))
    )
