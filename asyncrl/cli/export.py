"""`asyncrl export` turns one of a run's checkpoints into a Hugging Face model."""

import os
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import RunArgument, folder_from
from asyncrl.config import load_config
from asyncrl.errors import ConfigError
from asyncrl.records import checkpoints
from asyncrl.records.checksums import verify


def export(
    run: RunArgument,
    out: Annotated[
        Path | None,
        typer.Argument(
            metavar="OUT",
            help="The model is written to this new folder. The default is RUN/exports/step-N.",
        ),
    ] = None,
    step: Annotated[
        str,
        typer.Option(
            metavar="STEP",
            help="Export the checkpoint of this step number, the `last` one, or the `best` one "
            "by evaluation score.",
        ),
    ] = "last",
) -> None:
    """Convert one of a run's checkpoints into a Hugging Face model folder.

    The conversion runs in one process and needs no GPU.

    Example:

        asyncrl export runs/a my-model --step best
    """
    folder = folder_from(run)
    saved = checkpoints.saved_steps(folder)
    choices = {str(number): number for number in saved}
    named = {"last": checkpoints.latest_step(folder), "best": checkpoints.best_step(folder)}
    chosen = choices.get(step, named.get(step))
    if chosen is None:
        has = ", ".join(choices) or "none"
        raise ConfigError(f"{folder.root} has no checkpoint for --step {step}. It has: {has}.")
    checkpoint = checkpoints.path_of(folder, chosen)
    target = (out or folder.root / "exports" / checkpoint.name).absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConfigError(f"{target} exists already. Name a new folder.")
    verify(checkpoint)
    target.parent.mkdir(parents=True, exist_ok=True)

    from asyncrl.config.schema import ModelSettings
    from asyncrl.learner.main import export_checkpoint
    from asyncrl.models.source import open_architecture

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    config = load_config(folder.config)
    model = open_architecture(ModelSettings(path=str(folder.model_files)), config.learner.layers)
    export_checkpoint(config, model, checkpoint / checkpoints.LEARNER, folder, target)
    print(f"Step {chosen} is in {target}")
