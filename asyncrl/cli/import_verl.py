"""`asyncrl import verl` writes a config, headed by comments on what it converted and left out."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.config import load_config
from asyncrl.config.load import dump_settings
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
    """Print a config for a verl launch script, with its conversions and all that was left out."""
    from asyncrl.commands.verl.convert import MISSING, convert
    from asyncrl.commands.verl.script import launch_command

    words = arguments
    if not re.match(r"\+{0,2}[\w.]+=", arguments[0]):
        script, *rest = arguments
        words = launch_command(_read(script), rest, os.environ) + rest
    result = convert(words)

    report = ["Converted from verl:", *(f"- {note}" for note in result.notes)]
    missing = [key for key in ("model.path", "data.train") if result.get(key) == MISSING]
    report += [f"- Set {key} yourself." for key in missing]
    try:
        load_config(result.settings)
    except ConfigError as error:
        report += [f"- Mend this: {problem}" for problem in str(error).splitlines()]
    report.append(f"Not carried over: {len(result.not_carried) or 'nothing'}")
    report += [f"- {entry}" for entry in result.not_carried]
    # A line break in a value must not end its comment.
    report = ["".join(c if c.isprintable() else " " for c in line) for line in report]
    text = "".join(f"# {line}\n" for line in report) + dump_settings(result.settings)

    if out is None:
        print(text, end="")
    else:
        try:
            with out.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise ConfigError(f"Cannot create {out}: {error.strerror}.") from None
    if out is not None or not sys.stdout.isatty():
        print("\n".join(report), file=sys.stderr)


def _read(script: str) -> str:
    try:
        return Path(script).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the script {script}: {error}") from None
