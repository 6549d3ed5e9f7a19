"""This program is a logger's process: it sends its input's rows to wandb or TensorBoard."""

import json
import secrets
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.config.sources import take_own_sections
from asyncrl.config.teacher import hide_teachers_secrets
from asyncrl.records import checkpoints
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import RunFolder

Points = Iterable[tuple[str, int, dict[str, float]]]  # an axis's name, a place on it, and figures
MAY_HOLD_SECRETS = {"cluster", "slurm", "reward", "env"}


def without_secrets(config: Config) -> dict[str, Any]:
    """Return the settings that may leave the machine."""
    settings = config.model_dump(mode="json", exclude=MAY_HOLD_SECRETS)
    take_own_sections(settings["data"])
    hide_teachers_secrets(settings)
    return settings


def to_wandb(folder: RunFolder, points: Points) -> None:
    """Log the points to wandb. A resumed run goes on in the same wandb run."""
    import wandb

    config, id_file = load_config(folder.config), folder.wandb / "id"
    if not id_file.exists():
        folder.wandb.mkdir(exist_ok=True)
        write_atomically(id_file, secrets.token_hex(8).encode())
    run = wandb.init(
        project=config.log.wandb_project,
        name=folder.root.name,
        id=id_file.read_text(),
        resume="allow",
        dir=folder.root,
        config=without_secrets(config),
        allow_val_change=True,
        # Figures about the driver's machine would mislead, and gathering them probes for clouds.
        settings=wandb.Settings(
            x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off"
        ),
    )
    # The axis is not wandb's own step, which cannot go back as a run does after a restart.
    run.define_metric("*", step_metric="step")
    run.define_metric("eval/*", step_metric="version")
    for axis, place, figures in points:
        run.log(figures | {axis: place})
    run.finish()


def to_tensorboard(folder: RunFolder, points: Points) -> None:
    """Log the points to TensorBoard, hiding the steps that a restart has taken back."""
    from tensorboardX import SummaryWriter

    first_step = (checkpoints.latest_step(folder) or 0) + 1
    with SummaryWriter(str(folder.tensorboard), purge_step=first_step, flush_secs=10) as writer:
        for _, place, figures in points:
            for name, value in figures.items():
                writer.add_scalar(name, value, place)


def _points() -> Iterator[tuple[str, int, dict[str, float]]]:
    for kind, row in map(json.loads, sys.stdin):
        axis, prefix = ("version", f"eval/{row['set']}/") if kind == "eval" else ("step", "")
        place = row.pop(axis)
        yield (
            axis,
            place,
            {prefix + k: float(x) for k, x in row.items() if isinstance(x, int | float)},
        )


if __name__ == "__main__":
    # Slurm signals every process of a job. This one must log on until its input ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sink = {"wandb": to_wandb, "tensorboard": to_tensorboard}[sys.argv[1]]
    sink(RunFolder(sys.argv[2]), _points())
