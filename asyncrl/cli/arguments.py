"""Several commands take these arguments, and all show theirs in help in the same way."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperOption

from asyncrl.config import Config
from asyncrl.config.load import load_for
from asyncrl.config.schema import Mode
from asyncrl.records.folder import RunFolder

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="CONFIG is a YAML file of settings, and each KEY=VALUE overrides one setting, "
        "as in `learner.lr=1e-6`. Without a file, the overrides apply to the built-in "
        "quickstart config.",
        show_default=False,
    ),
]
RunArgument = Annotated[
    Path,
    typer.Argument(
        metavar="RUN",
        help="RUN is the run's folder, which is its `run.dir` setting.",
        show_default=False,
    ),
]
Target = Annotated[
    float | None,
    typer.Option(
        metavar="SCORE",
        help="Rank the configs by how soon they reached this evaluation score, or this "
        "training reward if they have no evaluation. The default is `eval.target`, or "
        "else 90% of the best config's improvement.",
    ),
]
Sft = Annotated[
    bool, typer.Option("--sft", help="Take the config for `asyncrl sft`, and not for `train`.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _value_in_help(parameter: Any, ctx: Any) -> str:
    """Name the type of an option's value. Typer would also name those of flags and arguments."""
    takes_value = isinstance(parameter, TyperOption) and not parameter.is_flag
    return (parameter.metavar or parameter.display_type(ctx)) if takes_value else ""


for _kind in (TyperArgument, TyperOption):
    _kind.display_type_rich = _value_in_help  # type: ignore[method-assign, assignment]


def config_from(
    arguments: list[str] | None,
    without_file: dict[str, Any] | None = None,
    mode: Mode | None = Mode.TRAIN,
) -> Config:
    """Load the config that `[CONFIG] [KEY=VALUE]...` names.

    With no file, the overrides apply to `without_file`, or else to the quickstart.
    With no `mode`, the config of a supervised run stays supervised.
    """
    arguments = arguments or []
    if arguments and not re.match(r"[\w.-]*=", arguments[0]):
        return load_for(mode, arguments[0], arguments[1:])
    return load_for(mode, without_file, arguments)


def folder_from(run: Path) -> RunFolder:
    """Return the folder that a RUN argument names. Raises ConfigError if it holds no run."""
    folder = RunFolder(run.expanduser().absolute())
    folder.require_run()
    return folder
