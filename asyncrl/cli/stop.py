"""`asyncrl stop` ends a live run cleanly, or cancels its waiting Slurm job."""

import contextlib
import time
from typing import Annotated

import typer

from asyncrl.cli.arguments import RunArgument, folder_from
from asyncrl.cli.status import read_status
from asyncrl.errors import RunError
from asyncrl.launch.slurm import job


def stop(
    run: RunArgument,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="Wait this many seconds for the run to end, and then exit with 1.",
        ),
    ] = 600,
) -> None:
    """Make a run save a checkpoint and end, and wait until it has.

    If the run's Slurm job is not training yet, the job is cancelled. To resume the run later, use
    `asyncrl train RUN/config.yaml`.

    Example:

        asyncrl stop runs/a
    """
    folder = folder_from(run)
    if not folder.is_live():
        if waiting := job.active_job(folder, or_ending=True):
            job.cancel(waiting)
            print(f"Cancelled job {waiting.id}, which was not training.")
        else:
            print(f"{folder.root} is not running.")
        return
    deadline = time.monotonic() + timeout
    while folder.is_live():
        # The request is repeated, because a run that is just starting clears out old ones.
        try:
            with contextlib.suppress(FileNotFoundError):
                folder.stop_request.touch()
        except OSError as error:
            raise RunError(f"Cannot ask the run to stop: {error}") from None
        if time.monotonic() > deadline:
            raise RunError(f"The run was asked to stop, and is still live after {timeout:g} s.")
        time.sleep(0.1)
    state = read_status(folder)
    if state["state"] == "queued":  # its job is about to end, or to requeue itself
        state |= folder.read_status() or {}
        if not state.get("asked_to_stop") and (requeued := job.active_job(folder)):
            job.cancel(requeued)
    if state["state"] not in ("stopped", "finished"):
        raise RunError(f"The run ended, but not cleanly: it is {state['state']}.")
    print(f"The run {state['state']} at step {state['step']}.")
