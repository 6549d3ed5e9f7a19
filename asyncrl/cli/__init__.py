"""This package is the `asyncrl` command. Subcommands import late, so that help is instant."""

import gc
import importlib.metadata
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from asyncrl.cli import (
    bench,
    check,
    doctor,
    eval,
    export,
    fork,
    import_verl,
    plan,
    replay,
    report,
    samples,
    score,
    set,
    sft,
    slurm,
    slurm_task,
    status,
    stop,
    sweep,
    train,
)
from asyncrl.errors import ConfigError, RunError
from asyncrl.records.terminal import as_text, discard_output

HELP = """\
asyncrl trains language models with reinforcement learning. Sampling and training run at the same
time, with a bound on how stale a trained token may be.

Most commands take a YAML file of settings, followed by KEY=VALUE overrides. Run
`asyncrl COMMAND --help` for a command's options.

Examples:

    asyncrl train                            # run the quickstart
    asyncrl check my.yaml                    # validate your own config
    asyncrl train my.yaml run.dir=runs/a     # train with it
    asyncrl report runs/a                    # chart the run
"""
IMPORT_HELP = """\
Convert another trainer's settings into an asyncrl config.

Example:

    asyncrl import verl run_grpo.sh --out my.yaml
"""

app = typer.Typer(
    help=HELP,
    epilog="The exit code is 0 if the command finished or stopped cleanly, 1 if it failed, and 2 "
    "if the settings or the input are wrong.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "sft": sft.sft,
    "check": check.check,
    "doctor": doctor.doctor,
    "status": status.status,
    "set": set.set_live,
    "stop": stop.stop,
    "fork": fork.fork,
    "slurm": slurm.slurm,
    "plan": plan.plan,
    "bench": bench.bench,
    "sweep": sweep.sweep,
    "report": report.report,
    "samples": samples.samples,
    "score": score.score,
    "eval": eval.evaluate,
    "export": export.export,
    "replay": replay.replay,
}
for name, command in COMMANDS.items():
    app.command(name)(command)
app.command("slurm-task", hidden=True)(slurm_task.slurm_task)
importers = typer.Typer(help=IMPORT_HELP, no_args_is_help=True)
importers.command("verl")(import_verl.verl)
app.add_typer(importers, name="import")


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"asyncrl {importlib.metadata.version('asyncrl')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """These options stand before any command. Each acts through its callback."""


def main() -> None:
    """Run the command line, and turn our own errors into a message and an exit code."""
    gc.set_threshold(100_000)  # or collecting takes a fifth of the time to import and to read data
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="asyncrl")
    except (ConfigError, RunError) as error:
        try:
            print(as_text(f"error: {error}"), file=sys.stderr, flush=True)
        except OSError:
            discard_output(sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
