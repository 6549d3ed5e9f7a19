"""`asyncrl import verl` writes a config, headed by what it could and could not convert."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.errors import ConfigError


def verl(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[SCRIPT] [KEY=VALUE]...",
            help="A launch script, which is read and not run; verl's overrides; or both.",
        ),
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A new file to write.")] = None,
) -> None:
    """Print a config for a verl launch script, marked if it would not be the same experiment.

    Example:

        asyncrl import verl run_dapo.sh --out dapo.yaml
    """
    from asyncrl.commands.verl.convert import convert
    from asyncrl.commands.verl.overrides import OVERRIDE
    from asyncrl.commands.verl.render import config_text, report_lines, warning_lines
    from asyncrl.commands.verl.script import launch_command

    words = arguments
    if not re.match(r"\+{0,2}[\w.]+=", arguments[0]):
        script, *rest = arguments
        overrides = [word for word in rest if OVERRIDE.fullmatch(word)]
        others = [word for word in rest if word not in overrides]
        path = os.path.expanduser(script)
        words = launch_command(_read(script), others, os.environ, path) + overrides
    result = convert(words)
    text = config_text(result)

    if out is None:
        print(text, end="")
    else:
        try:
            with out.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise ConfigError(f"Cannot create {out}: {error.strerror}.") from None
    lines = warning_lines(result)
    if out is not None or not sys.stdout.isatty():  # or the terminal shows the report already
        lines += report_lines(result)
    if out is not None:
        lines.append(f"Next: asyncrl {result.command} {shlex.quote(str(out))}")
    if lines:
        print("\n".join(lines), file=sys.stderr)


def _read(script: str) -> str:
    try:
        return Path(script).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the script {script}: {error}") from None
