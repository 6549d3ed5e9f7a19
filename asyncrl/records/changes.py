"""This module records what `asyncrl set` has changed, so that a resume keeps those changes."""

import json
import time
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.config.live import LIVE_KEYS, weight_keys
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
    standing, weights, rows = _standing(folder, at_start), weight_keys(at_start), []
    for key, value in values.items():
        earlier = standing[key]["replaces"] if key in standing else []
        replaces = list(dict.fromkeys([*earlier, at_start.value_of(key)]))
        rows.append({"time": time.time(), "step": step, "key": key, "value": value})
        rows[-1]["replaces"] = replaces
        if key in weights:  # A resume may rename a source, but cannot move it in the list.
            rows[-1]["source_number"] = weights.index(key)
    append_rows(folder.changes, rows)


def kept_values(folder: RunFolder, given: Config) -> dict[str, Any]:
    """A change outlasts a value that it replaced. Any other value is the user's newer wish."""
    return {
        key: row["value"]
        for key, row in _standing(folder, given).items()
        if key not in NOT_KEPT and given.value_of(key) in set(row["replaces"]) - {row["value"]}
    }


def _standing(folder: RunFolder, given: Config) -> dict[str, dict[str, Any]]:
    """Return the last change of each of `given`'s keys, unless a later start set it otherwise."""
    last = {row.get("source_number", row["key"]): row for row in read_rows(folder.changes)}
    if not last or not folder.config.exists():
        return {}
    stored = load_config(folder.config)
    keys, stored_keys = _keys_in(given), _keys_in(stored)
    return {
        keys[setting]: row
        for setting, row in last.items()
        if setting in keys.keys() & stored_keys
        and row["value"] == stored.value_of(stored_keys[setting])
    }


def _keys_in(config: Config) -> dict[str | int, str]:
    """Map each live setting to its key in this config. A weight goes by its source's number."""
    return dict([*((key, key) for key in LIVE_KEYS.values()), *enumerate(weight_keys(config))])
