"""`asyncrl sweep` compares settings, and ends with one table and one report."""

import contextlib
import functools
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import Settings, Target, config_from
from asyncrl.cli.report import write_report
from asyncrl.cli.slurm import submit_job
from asyncrl.config import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.signals import handle_stop_signals
from asyncrl.records.folder import RunFolder, SweepFolder
from asyncrl.records.terminal import as_text


def sweep(
    settings: Settings = None,
    over: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Try each of these values of one setting. Repeat the option to make a grid.",
        ),
    ] = None,
    seeds: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="Train each combination with this many seeds, counting up from `run.seed`.",
        ),
    ] = 1,
    halve: Annotated[
        bool,
        typer.Option(
            "--halve",
            help="Use successive halving: train in stages, and stop the worse half of the "
            "combinations after each stage.",
        ),
    ] = False,
    target: Target = None,
    submit: Annotated[
        bool,
        typer.Option(
            "--submit", help="Submit each run as a Slurm job, and wait for all of the jobs."
        ),
    ] = False,
) -> None:
    """Train one run for each combination of settings, and rank the results.

    The runs go into folders under `run.dir`, and the sweep ends with a table and an HTML report. To
    resume a sweep, repeat the command with the same `run.dir`.

    Example:

        asyncrl sweep my.yaml run.dir=runs/lag --over staleness.max_lag=0,4
    """
    if not over and seeds == 1:
        raise ConfigError("Say what to compare, such as --over staleness.max_lag=1,4 or --seeds 3.")

    from asyncrl.commands import sweep as sweeps
    from asyncrl.commands.report.ranking import as_text_table, rank
    from asyncrl.commands.sweep import grid, record, runners
    from asyncrl.launch.preflight.resolve import new_name

    def load(overrides: list[str]) -> Config:
        return config_from([*(settings or []), *overrides])

    combinations = grid.combinations(load, over or [], seeds, Path(f"runs/{new_name()}"))
    folder = SweepFolder(combinations[0].folders[0].root.parent)
    if RunFolder(folder.root).marker.exists():
        raise ConfigError(f"run.dir: {folder.root} holds a run. A sweep needs its own folder.")
    again = as_text(f"To go on, repeat the command with run.dir={shlex.quote(str(folder.root))}")
    handle_stop_signals(signal.default_int_handler)  # while a run trains, it takes them over
    try:
        with contextlib.redirect_stdout(sys.stderr):
            sweeps.check(combinations, halve)
            record.take_up(folder, [config for x in combinations for config in x.configs])
            runner = functools.partial(runners.as_jobs, submit_job) if submit else runners.in_turn
            failures = sweeps.sweep(combinations, halve, runner)
    except (runners.Stopped, KeyboardInterrupt):
        print(f"The sweep has stopped. {again}")
        return

    runs = [run for x in combinations for run in x.folders if run.config.exists()]
    if runs:
        ranking = rank(runs, target)
        print(as_text("\n".join(as_text_table(ranking))))
        write_report(ranking, folder.report)
    if failures:
        reasons = [f"{run.name}: {reason.splitlines()[0]}" for run, reason in failures.items()]
        raise RunError("\n".join(["These runs failed:", *reasons, again]))
