"""This module finds the user's function or class that a `file.py:name` setting names.

It remembers the source of each such file, and of the modules beside it that it imports. A process
that is given those sources runs them, whatever has happened to the files since.
"""

import ast
import contextlib
import importlib.util
import io
import json
import linecache
import os
import sys
from collections.abc import Iterator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import xxhash

from asyncrl.errors import ConfigError

Sources = dict[str, bytes]  # by the file's path

_sources: Sources = {}
_is_pinned = False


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

    A file runs once, however many of its names are used. Unless the sources are pinned, it runs
    again when it or a module beside it has changed.
    """
    file, _, attribute = name.rpartition(":")
    path = os.path.abspath(file)
    folder = os.path.dirname(path)
    if not _is_pinned:
        _take_up_edits(folder)
    _remember(path, folder)
    if path not in _sources:
        raise ConfigError(f"{setting}: there is no file {file}.")
    module_name = f"asyncrl_user_{xxhash.xxh3_64_hexdigest(os.fsencode(path) + _sources[path])}"
    if module_name not in sys.modules:
        _offer_neighbours(folder)
        module = sys.modules[module_name] = importlib.util.module_from_spec(
            _spec_of(module_name, path)
        )
        try:
            _SourceLoader(module_name, path).exec_module(module)
        except BaseException as error:
            del sys.modules[module_name]
            if isinstance(error, KeyboardInterrupt):
                raise
            raise ConfigError(f"{setting}: importing {file} raised {error!r}.") from None
    found = getattr(sys.modules[module_name], attribute, None)
    if not callable(found):
        raise ConfigError(f"{setting}: {file} has no function {attribute}.")
    return found


def known_sources() -> Sources:
    """Return the sources that this process has read or was given."""
    return dict(_sources)


def use_sources(sources: Sources) -> None:
    """Make this process import these sources in place of their files, and ignore all edits."""
    global _is_pinned
    _sources.update(sources)
    _is_pinned = True


def save_sources(path: Path) -> None:
    """Write the sources that this process has read to a file, for `pin_sources`."""
    path.write_text(json.dumps({file: text.decode("latin-1") for file, text in _sources.items()}))


def pin_sources(path: Path) -> None:
    """Make this process, and its workers, import the sources that `save_sources` wrote."""
    saved = json.loads(path.read_text())
    use_sources({file: text.encode("latin-1") for file, text in saved.items()})


class _SourceLoader(machinery.SourceFileLoader):
    """This loader runs a file's remembered source, and shows that source in tracebacks."""

    def get_data(self, path: str) -> bytes:
        return _sources[path] if path in _sources else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        source = _sources.setdefault(self.path, self.get_data(self.path))
        code = compile(source, self.path, "exec", dont_inherit=True)
        lines = io.StringIO(importlib.util.decode_source(source)).readlines()
        linecache.cache[self.path] = (len(source), None, lines, self.path)  # None: never stale
        return code


class _Finder(machinery.FileFinder):
    """This finder serves the modules in one of the user's folders, remembered ones first."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        known = [path for path in _files_of(stem) if path in _sources]
        spec = _spec_of(fullname, known[0]) if known else super().find_spec(fullname, target)
        if spec is None and _known_in(stem):  # a deleted package that had no __init__.py
            spec = machinery.ModuleSpec(fullname, None)
            spec.submodule_search_locations = [stem]
        if spec is not None and spec.submodule_search_locations:
            sys.path_importer_cache[stem] = _Finder(stem)
        return spec


def _spec_of(name: str, path: str) -> machinery.ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, path))
    assert spec is not None
    return spec


def _offer_neighbours(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    if not _holds_libraries(folder):
        sys.path_importer_cache[folder] = _Finder(folder)


def _take_up_edits(folder: str) -> None:
    """If a remembered file in this folder has changed, read and run the folder's files anew."""
    paths = _known_in(folder)
    if all(_read(path) == _sources[path] for path in paths):
        return
    for name, module in list(sys.modules.items()):
        loader = vars(module).get("__loader__") if type(module) is ModuleType else None
        if isinstance(loader, _SourceLoader) and loader.path in paths:
            del sys.modules[name]
            # `from package import module` would still find the module in its package.
            package, _, last = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)
    for path in paths:
        del _sources[path]
    for path in paths:
        _remember(path, folder)


def _remember(file: str, folder: str) -> None:
    """Read a file, and the modules in `folder` that it may import, even inside a function."""
    wanted = [file]
    while wanted:
        path = wanted.pop()
        if path not in _sources and (source := _read(path)) is not None:
            _sources[path] = source
            if not _holds_libraries(folder):
                with contextlib.suppress(SyntaxError, ValueError):  # importing it will report that
                    wanted += _imported_files(path, folder)


def _imported_files(path: str, folder: str) -> Iterator[str]:
    """Yield each path that an import statement of this file could mean."""
    for node in ast.walk(ast.parse(_sources[path])):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        base, prefix = folder, ""
        if isinstance(node, ast.ImportFrom):
            base = os.path.normpath(path + "/.." * node.level) if node.level else folder
            prefix = f"{node.module}." if node.module else ""
        for parts in [(prefix + alias.name).split(".") for alias in node.names]:
            if parts[0] != "asyncrl":  # a checkout of asyncrl may lie beside the file
                for length in range(1, len(parts) + 1):
                    yield from _files_of(os.path.join(base, *parts[:length]))


def _files_of(stem: str) -> tuple[str, str]:
    return f"{stem}/__init__.py", f"{stem}.py"


def _known_in(folder: str) -> list[str]:
    return [path for path in list(_sources) if path.startswith(os.path.join(folder, ""))]


def _holds_libraries(folder: str) -> bool:
    return os.path.basename(folder) in ("site-packages", "dist-packages")


def _read(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
