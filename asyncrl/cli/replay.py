"""`asyncrl replay` trains the learner again on the samples that a run recorded."""

from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import RunArgument, folder_from
from asyncrl.config import load_config


def replay(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Each KEY=VALUE overrides one of the run's settings, as in "
            "`learner.pipeline_parallel=2`.",
        ),
    ] = None,
    start: Annotated[
        int,
        typer.Option(
            metavar="STEP",
            help="Start from the checkpoint of this step. With 0, start from `model.path`, "
            "or in a fork, from the checkpoint that it began with.",
        ),
    ] = 0,
    stop: Annotated[
        int | None,
        typer.Option(
            metavar="STEP",
            help="Stop after this step. By default, every recorded step is replayed.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Write the results to this new folder. The default is one under RUN/replays.",
        ),
    ] = None,
    profile: Annotated[
        bool,
        typer.Option(
            "--profile", help="Write a Chrome trace of each rank with the PyTorch profiler."
        ),
    ] = False,
) -> None:
    """Train again on the responses that a run recorded, without sampling.

    Only the learner runs, so use this command to reproduce a crash in training, to profile a step,
    or to try another parallelism.

    Example:

        asyncrl replay runs/a --start 200 --stop 201 --profile
    """
    folder = folder_from(run)
    config = load_config(folder.config, overrides or [])

    from asyncrl.commands.replay import replay
    from asyncrl.launch.preflight.supervised import unused_settings

    for warning in unused_settings(config):
        print(f"warning: {warning}")
    print(f"The replay is in {replay(folder, config, start, stop, out, profile)}")
