"""The `asyncrl` command. Each subcommand imports what it needs, so that help is instant."""

import os
import sys

import typer

from asyncrl.cli import check, export, status, stop, train
from asyncrl.errors import ConfigError, RunError

app = typer.Typer(
    help="A fully asynchronous off-policy RL trainer for language models.",
    epilog="Exit codes: 0 finished or stopped cleanly, 1 failed, 2 bad settings or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (train.train, check.check, status.status, stop.stop, export.export):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="asyncrl")
    except (ConfigError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
