"""This module records what `asyncrl set` has changed, so that a resume keeps those changes."""

import json
import time
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.config.live import live_keys
from asyncrl.records.files import append_rows, read_rows
from asyncrl.records.folder import RunFolder

NOT_KEPT = {"rollout.replicas"}  # A resume may have other devices.


def changed(config: Config, values: dict[str, Any]) -> Config:
    """Return a copy of the config with these values, or raise if they do not fit the others."""
    texts = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()
    }
    overrides = [f"{key}={text}" for key, text in texts.items()]
    return load_config(config.model_dump(), overrides).in_mode(config.mode)


def record(folder: RunFolder, step: int, values: dict[str, Any], at_start: Config) -> None:
    """Record changes before `config.yaml` is rewritten. `at_start` is what the run began with."""
    standing, rows = _standing(folder), []
    for key, value in values.items():
        earlier = standing[key]["replaces"] if key in standing else []
        replaces = list(dict.fromkeys([*earlier, at_start.value_of(key)]))
        rows.append({"time": time.time(), "step": step, "key": key, "value": value})
        rows[-1]["replaces"] = replaces
    append_rows(folder.changes, rows)


def kept_values(folder: RunFolder, given: Config) -> dict[str, Any]:
    """A change outlasts a value that it replaced. Any other value is the user's newer wish."""
    kept = set(live_keys(given)) - NOT_KEPT
    return {
        key: row["value"]
        for key, row in _standing(folder).items()
        if key in kept and given.value_of(key) in set(row["replaces"]) - {row["value"]}
    }


def _standing(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """Return each setting's last change, unless a later start set it to something else."""
    last = {row["key"]: row for row in read_rows(folder.changes)}
    if not last or not folder.config.exists():
        return {}
    config = load_config(folder.config)
    keys = [key for key in live_keys(config) if key in last]
    return {key: last[key] for key in keys if last[key]["value"] == config.value_of(key)}
