"""This module finds the file of `package.module:function`, and the package around a user's file."""

import ast
import importlib.util
import os
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path

from asyncrl.errors import ConfigError


def resolve_module(setting: str, name: str) -> str:
    """Turn `package.module:function`, or slime's form with a last dot, into `file.py:function`.

    The working directory is searched first. An installed package keeps its name, since another
    node may have it at another path.
    """
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    top, *rest = module.split(".")
    specs = [PathFinder.find_spec(top, [os.getcwd()]), importlib.util.find_spec(top)]
    for spec in filter(None, specs):
        stems = [os.path.join(folder, *rest) for folder in spec.submodule_search_locations or []]
        files = [file for stem in stems for file in files_of(stem)]
        files = files if stems or rest else [spec.origin or ""]
        for file in filter(os.path.isfile, files):
            is_installed = any(map(holds_libraries, map(str, Path(file).parents)))
            return f"{module if is_installed else os.path.realpath(file)}:{attribute}"
    raise ConfigError(
        f"{setting}: there is no module {module}, in the working directory or installed."
    )


def outermost_package(path: str, source: bytes, exists: Callable[[str], bool]) -> str | None:
    """Return the folder of the outermost package that a file is a part of, if it is in one.

    A folder without __init__.py is a package too, if the file's imports treat it as one.
    """
    folders, depth = list(map(str, Path(path).parents))[:-1], 0
    names = list(map(os.path.basename, folders))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            depth = max(depth, node.level)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in [(prefix + alias.name).split(".") for alias in node.names]:
                if rest and top in names:
                    stem = os.path.join(folders[names.index(top)], rest[0])
                    if os.path.isdir(stem) or any(map(exists, files_of(stem))):
                        depth = max(depth, names.index(top) + 1)
    while depth < len(folders) and exists(files_of(folders[depth])[0]):
        depth += 1
    return folders[min(depth, len(folders)) - 1] if depth and folders else None


def files_of(stem: str) -> tuple[str, str]:
    """Return the two files that could hold the module at this path."""
    return f"{stem}/__init__.py", f"{stem}.py"


def holds_libraries(folder: str) -> bool:
    return os.path.basename(folder) in ("site-packages", "dist-packages")
