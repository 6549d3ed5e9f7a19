"""`asyncrl set` asks a live run to change settings, and waits for its answer."""

from typing import Annotated

import typer

from asyncrl.cli.arguments import RunArgument, folder_from
from asyncrl.config import load_config
from asyncrl.config.live import live_keys
from asyncrl.errors import ConfigError
from asyncrl.launch.requests import ask

ANSWER_S = 120


def set_live(
    run: RunArgument,
    changes: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=VALUE...",
            help="Each KEY=VALUE gives a setting its new value, as in `staleness.max_lag=4`.",
        ),
    ],
) -> None:
    """Change settings of a run while it trains.

    You can change `rollout.replicas`, `learner.lr`, every `staleness` setting, and the weight of a
    training source, as `data.train.NAME.weight` or `data.train.0.weight`. The learning rate and
    the staleness settings take effect between two steps.

    Example:

        asyncrl set runs/a staleness.max_lag=8 learner.lr=5e-7
    """
    folder = folder_from(run)
    if not folder.is_live() or not folder.config.exists():
        raise ConfigError(f"{folder.root} is not running. Give the settings when you resume it.")
    wanted = load_config(folder.config, changes)
    values, allowed = {}, live_keys(wanted)
    for change in changes:
        key = change.partition("=")[0]
        if key not in allowed:
            others = ", ".join(dict.fromkeys(allowed.values()))
            raise ConfigError(f"{key} cannot change in a live run; {others} can.")
        values[allowed[key]] = wanted.value_of(key)
    ask(folder, values, ANSWER_S)
    print("\n".join(f"{key} is now {value}." for key, value in values.items()))
