"""`asyncrl fork` makes a new run that begins at another run's checkpoint."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import RunArgument, folder_from
from asyncrl.launch.signals import handle_stop_signals
from asyncrl.records.folder import RunFolder
from asyncrl.records.terminal import as_text


def fork(
    run: RunArgument,
    new: Annotated[
        Path,
        typer.Argument(
            metavar="NEW",
            help="NEW is the new run's folder, and must not exist.",
            show_default=False,
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Each KEY=VALUE overrides one of RUN's settings, as in `batch.prompts=64`.",
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Begin at the checkpoint of this step. The default is the newest."
        ),
    ] = None,
) -> None:
    """Make a new run from a run's checkpoint, with its optimizer's state.

    Unlike a resume, a fork may have other data, batch sizes or a new seed. It counts its steps on
    from the checkpoint's. RUN is not changed, and may be live. This command only makes the folder,
    and prints the command that trains the fork.

    Example:

        asyncrl fork runs/a runs/b --step 200 data.train=harder.jsonl run.steps=400
    """
    handle_stop_signals(lambda *_: sys.exit(1))  # An exit removes the unfinished folder.
    parent, folder = folder_from(run), RunFolder(new.expanduser().absolute())

    from asyncrl.commands.fork import fork

    with contextlib.redirect_stdout(sys.stderr):  # A reward's file may print as it is imported.
        made = fork(parent, folder, step, overrides or [])
    for warning in made.warnings:
        print(as_text(f"warning: {warning}"), file=sys.stderr)
    place = "its parent's place in the data" if made.continues_data else "the start of its data"
    command = ["asyncrl", made.command, str(folder.config)]
    command += ["run.steps=N"] * (made.last_step == made.step)
    print(f"The fork has the checkpoint of step {made.step}, and begins at {place}.")
    print(as_text(f"To train it: {shlex.join(command)}"))
