"""This module finds the user's function or class that a `file.py:name` setting names."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import xxhash

from asyncrl.errors import ConfigError


def resolve_name(setting: str, name: str, default: str | None = None) -> str:
    """Return `file.py:name` with an absolute path. `default` is the name for a bare `file.py`."""
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py") and default:
        file, attribute = name, default
    if not file.endswith(".py") or not attribute:
        raise ConfigError(f"{setting} must be file.py:name, not {name}.")
    return f"{Path(file).expanduser().resolve()}:{attribute}"


def import_name(setting: str, name: str) -> Any:
    """Return the function or class that `file.py:name` names.

    A file runs once, however many of its names are used, unless it has changed.
    """
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise ConfigError(f"{setting}: there is no file {file}.")
    module_name = (
        f"asyncrl_user_{xxhash.xxh3_64_hexdigest(file.encode() + Path(file).read_bytes())}"
    )
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        if str(Path(file).parent) not in sys.path:
            sys.path.append(str(Path(file).parent))  # the file may import its neighbours
        try:
            spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[module_name]
            raise ConfigError(f"{setting}: importing {file} raised {error!r}.") from None
    found = getattr(sys.modules[module_name], attribute, None)
    if not callable(found):
        raise ConfigError(f"{setting}: {file} has no function {attribute}.")
    return found
