"""This script prints what `./run` has to install for these asyncrl arguments, one name a line.

A name is one of asyncrl's extras, or `sglang-cpu` or `sglang-cuda`. For a script that is only
printed it is `path-of-sglang-cuda`, which installs nothing.
"""

import importlib.util
import os
import sys
from pathlib import Path

import typer

from asyncrl import Config, ConfigError
from asyncrl.cli import app
from asyncrl.cli.arguments import config_from

COMMANDS = ("train", "check", "eval", "slurm", "bench", "doctor")
CUDA_SGLANG = Path(__file__).parents[1] / ".venv-sglang-cuda" / "installed"


def needed(command: str, *arguments: str) -> list[str]:
    if command not in COMMANDS or "--help" in arguments:
        return []
    parser = typer.main.get_command(app).commands[command]
    given = parser.make_context(command, list(arguments), resilient_parsing=True).params
    try:
        config = config_from(list(given.get("settings") or []))
    except ConfigError:
        return []  # asyncrl itself will say what is wrong
    is_a_job = command == "slurm" or bool(given.get("submit"))
    if config.slurm.image and (is_a_job or command == "check"):
        return []  # the container has its own packages
    extras = {
        "ray": is_a_job or config.run.launcher == "ray",
        "wandb": config.log.wandb_project,
        "tensorboard": config.log.tensorboard,
        "mcp": any(task.env.mcp for task in config.tasks()),
    }
    names = [extra for extra, is_used in extras.items() if is_used]
    named = config.rollout.sglang_python or os.environ.get("ASYNCRL_SGLANG_PYTHON")
    if config.rollout.engine == "sglang" and not named and not importlib.util.find_spec("sglang"):
        device = sglang_device(config, command, is_a_job)
        only_prints = command == "slurm" and not given.get("submit") and device == "cuda"
        names.append("path-of-sglang-cuda" if only_prints else f"sglang-{device}")
    return names


def sglang_device(config: Config, command: str, is_a_job: bool) -> str:
    """Return which build of SGLang the command needs: "cpu" or "cuda".

    A job's nodes have GPUs although a login node has none. `check` can use either build.
    """
    if config.run.device == "cpu":
        return "cpu"
    is_for_gpus = is_a_job or config.run.device == "cuda" or config.cluster.address
    if is_for_gpus and (command != "check" or CUDA_SGLANG.exists()):
        return "cuda"

    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"


if __name__ == "__main__":
    print("\n".join(needed(*sys.argv[1:])))
