"""`asyncrl report` writes the HTML page about one or more runs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from asyncrl.cli.arguments import Target
from asyncrl.errors import ConfigError
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import BenchFolder, RunFolder, SweepFolder, runs_at

if TYPE_CHECKING:
    from asyncrl.commands.report.ranking import Ranking


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...",
            help="Each RUN is the folder of a run, a sweep or a benchmark. Several runs are "
            "drawn in the same charts.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the report to this file. The default is report.html in the first folder.",
        ),
    ] = None,
    target: Target = None,
) -> None:
    """Write an HTML report with charts of one or more runs.

    The runs may still be training. The report is a single file that opens without a network.

    Example:

        asyncrl report runs/a runs/b --out compare.html
    """
    folders = _runs_among(runs)
    sweep = SweepFolder(runs[0].expanduser().absolute())
    file = out or (sweep if sweep.record.exists() else folders[0]).report

    from asyncrl.commands.report.ranking import rank

    write_report(rank(folders, target), file)


def write_report(ranking: "Ranking", file: Path) -> None:
    from asyncrl.commands.report import render

    page = render(ranking)
    try:
        write_atomically(file, page.encode(errors="replace"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {file}: {error}. Choose another --out.") from None
    print(f"The report is {file}")


def _runs_among(paths: list[Path]) -> list[RunFolder]:
    """List the runs at these paths. What holds none is skipped with a note, if another has one."""
    folders: dict[Path, RunFolder] = {}
    problems = []
    for path in (path.expanduser().absolute() for path in paths):
        if not path.exists():
            raise ConfigError(f"{path} is not a run's folder: it does not exist.")
        try:
            # A benchmark or a sweep that is under way, or was cut off, lacks some of its runs.
            held = [*BenchFolder(path).runs, *SweepFolder(path).runs()]
            found = [run for run in held if run.config.exists()] or runs_at(path)
            for folder in found or [RunFolder(path)]:
                folder.require_run()
                folders[folder.root] = folder
        except ConfigError as error:
            problems.append(error)
    if not folders:
        raise problems[0]
    for problem in problems:
        print(f"Skipped: {problem}", file=sys.stderr)
    return list(folders.values())
