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
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as the layout."),
    ] = None,
    start: Annotated[int, typer.Option(help="The checkpoint to start from. 0: the model.")] = 0,
    stop: Annotated[int | None, typer.Option(help="The last step. By default, all.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder. By default, one under RUN/replays.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Trace each rank.")] = False,
) -> None:
    """Train the learner alone on a run's samples, to reproduce a crash or to profile it."""
    folder = folder_from(run)
    config = load_config(folder.config, overrides or [])

    from asyncrl.commands.replay import replay

    print(f"The replay is in {replay(folder, config, start, stop, out, profile)}")
