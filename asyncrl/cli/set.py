from typing import Annotated

import typer

from asyncrl.cli.arguments import Run, folder_from
from asyncrl.config import load_config
from asyncrl.errors import ConfigError
from asyncrl.launch.requests import LIVE_SETTINGS, ask
from asyncrl.store.changes import value_of

ANSWER_S = 120


def set_live(
    run: Run,
    changes: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="Such as `staleness.max_lag=4`.")
    ],
) -> None:
    """Change the replicas of a live run, or from its next step, its staleness or learning rate."""
    folder = folder_from(run)
    if not folder.is_live() or not folder.config.exists():
        raise ConfigError(f"{folder.root} is not running. Give the settings when you resume it.")
    wanted = load_config(folder.config, changes)
    values = {}
    for change in changes:
        key = change.partition("=")[0]
        if key not in LIVE_SETTINGS:
            raise ConfigError(f"{key} cannot change in a live run; {', '.join(LIVE_SETTINGS)} can.")
        values[key] = value_of(wanted, key)
    ask(folder, values, ANSWER_S)
    print("\n".join(f"{key} is now {value}." for key, value in values.items()))
