"""`asyncrl slurm` prints or submits the sbatch script of a run."""

import contextlib
import sys
from typing import Annotated

import typer

from asyncrl.cli.arguments import Settings, Sft, config_from
from asyncrl.config import Config
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError
from asyncrl.launch.slurm import job
from asyncrl.launch.slurm.script import job_name, memory_requests, sbatch_script
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import BenchFolder


def slurm(
    settings: Settings = None,
    submit: Annotated[
        bool,
        typer.Option(
            "--submit",
            help="Download the model and the data, check the config, and submit the job. Without "
            "this flag, the script is only printed.",
        ),
    ] = False,
    sft: Sft = False,
) -> None:
    """Print or submit an sbatch script that trains across nodes.

    The numbers of nodes and GPUs follow from the config. Before its time limit, the job saves a
    checkpoint and requeues itself.

    Examples:

        asyncrl slurm my.yaml > train.sbatch
        asyncrl slurm my.yaml slurm.partition=gpu --submit
        asyncrl slurm --sft my.yaml --submit
    """
    config = config_from(settings, mode=Mode.SUPERVISED if sft else None)
    if submit:
        submit_job(config)
        return

    from asyncrl.launch.preflight.portable import for_printing, host_memory_of
    from asyncrl.launch.preflight.supervised import unused_settings

    config, warnings = for_printing(config)
    warnings += unused_settings(config)
    memory = memory_requests(config, host_memory_of(config))[0]
    print(sbatch_script(config, memory=memory), end="")
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def submit_job(config: Config, bench_request: bytes | None = None) -> None:
    """Check the config and submit its job, which trains, or benchmarks if given a request."""
    from asyncrl.launch.preflight.describe import describe
    from asyncrl.launch.preflight.portable import for_printing, for_submitting, host_memory_of

    sbatch_script(for_printing(config)[0])  # finds the script's mistakes before any download
    with contextlib.redirect_stdout(sys.stderr):
        config, checked = for_submitting(config)
    folder = checked.folder
    with folder.lock():
        if earlier := job.active_job(folder, or_ending=True):
            raise ConfigError(
                f"run.dir: job {earlier.id} has {folder.root}, and has not ended yet."
            )
        print("\n".join(describe(checked)))
        if bench_request is not None:
            write_atomically(BenchFolder(folder.root).request, bench_request)
        elif not folder.marker.exists():  # an earlier start's is kept with that start's records
            folder.mark(checked.identity)
        task = "train" if bench_request is None else "bench"
        number = job.submit(folder, config, task, host_memory_of(config))
        job.write_job(folder, job.SlurmJob(number, job_name(folder.root)))
    print(f"Submitted job {number}. Its log will be {folder.root}/slurm-{number}.log")
