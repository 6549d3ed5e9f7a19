"""A run is where its folder is, so its settings follow when that is copied or moved."""

import json
import os
import re
from pathlib import Path
from typing import Any

from asyncrl.config.schema import Mode


def in_its_folder(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """If `file` is a run's own config, point `run.dir` and the paths below it at where it lies."""
    file = file.resolve() if file.is_symlink() else file.absolute()
    run = settings.get("run") or {}
    if file.name != "config.yaml" or not isinstance(run, dict):
        return settings
    old, new, marker = run.get("dir"), str(file.parent), _marker_in(file.parent)
    if marker is None or marker.get("dir", old) != old:  # the user has edited run.dir
        return settings
    if isinstance(old, str) and os.path.isabs(old):
        if os.path.realpath(old) == os.path.realpath(new):
            return settings
        settings = _moved(settings, [os.path.normpath(old), old, os.path.realpath(old)], new)
    return settings | {"run": run | {"dir": new}}


def is_a_runs_config(file: Path) -> bool:
    return file.name == "config.yaml" and _marker_in(file.parent) is not None


def mode_of_run(file: Path) -> Mode:
    """Return the mode of the run whose config this file is. Any other file is for RL."""
    marker = _marker_in(file.resolve().parent) if file.resolve().name == "config.yaml" else None
    return Mode(marker["identity"].get("mode", "train")) if marker else Mode.TRAIN


def _marker_in(folder: Path) -> dict[str, Any] | None:
    """Read a run's run.json. Other programs write a file of that name too."""
    try:
        marker = dict(json.loads((folder / "run.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return marker if {"format", "identity"} <= marker.keys() else None


def _moved(value: Any, old_roots: list[str], new_root: str) -> Any:
    """Rewrite each path below the old folder, if what it names has come along to the new one."""
    if isinstance(value, dict):
        return {key: _moved(item, old_roots, new_root) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, old_roots, new_root) for item in value]
    for old in old_roots:
        if isinstance(value, str) and value.startswith(f"{old}/"):
            path = new_root + value.removeprefix(old)
            bare = re.sub(r"[:@][^/]*$", "", path)  # without a function's name or a split
            if os.path.exists(path) or os.path.exists(bare):
                return path
    return value
