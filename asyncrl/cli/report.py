"""`asyncrl report` writes the HTML page about one or more runs."""

from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import folder_from
from asyncrl.errors import ConfigError
from asyncrl.records.files import write_atomically


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="The runs' folders. Several runs are overlaid."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write. By default, the first run's report.html."),
    ] = None,
) -> None:
    """Write one HTML file about runs, live or ended. It needs no network."""
    folders = [folder_from(run) for run in runs]
    target = out or folders[0].report

    from asyncrl.commands.report import render

    page = render(folders)
    try:
        write_atomically(target, page.encode(errors="replace"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {target}: {error}. Choose another --out.") from None
    print(f"The report is {target}")
