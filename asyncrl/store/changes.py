"""What `asyncrl set` has changed, and keeping it when the run resumes by its first command."""

import json
import time
from typing import Any

from asyncrl.config import Config, load_config
from asyncrl.store.files import append_rows, read_rows
from asyncrl.store.folder import RunFolder

KEPT = ("staleness.max_lag", "staleness.publish_every", "staleness.overdue", "learner.lr")


def value_of(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def changed(config: Config, values: dict[str, Any]) -> Config:
    """A copy. Raises if the values do not fit the other settings."""
    texts = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()
    }
    return load_config(config.model_dump(), [f"{key}={text}" for key, text in texts.items()])


def record(folder: RunFolder, step: int, values: dict[str, Any], at_start: Config) -> None:
    """Before `config.yaml` is rewritten. `at_start` is what the live run began with."""
    standing, rows = _standing(folder), []
    for key, value in values.items():
        earlier = standing[key]["replaces"] if key in standing else []
        replaces = list(dict.fromkeys([*earlier, value_of(at_start, key)]))
        rows.append({"time": time.time(), "step": step, "key": key, "value": value})
        rows[-1]["replaces"] = replaces
    append_rows(folder.changes, rows)


def kept_values(folder: RunFolder, given: Config) -> dict[str, Any]:
    """A change outlasts a value that it replaced. Any other value is the user's newer wish."""
    return {
        key: row["value"]
        for key, row in _standing(folder).items()
        if key in KEPT and value_of(given, key) in set(row["replaces"]) - {row["value"]}
    }


def _standing(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """Each setting's last change, unless a later start set it to something else."""
    last = {row["key"]: row for row in read_rows(folder.changes)}
    if not last or not folder.config.exists():
        return {}
    config = load_config(folder.config)
    return {key: row for key, row in last.items() if row["value"] == value_of(config, key)}
