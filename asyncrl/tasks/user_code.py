"""This module finds the user's function or class that a `file.py:name` setting names.

It remembers the source of each such file, and of the modules beside it that it imports. A process
that is given those sources runs them, whatever has happened to the files since.
"""

import ast
import contextlib
import importlib.util
import io
import itertools
import json
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import xxhash

from asyncrl.errors import ConfigError, RunError
from asyncrl.tasks.modules import files_of, holds_libraries, outermost_package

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
    """Return the function or class that `file.py:name`, or an installed `module:name`, names.

    A file runs once, however many of its names are used. Unless the sources are pinned, it runs
    again when it or a module beside it has changed.
    """
    file, _, attribute = name.rpartition(":")
    try:
        is_file = file.endswith(".py")
        module = _import_file(os.path.abspath(file)) if is_file else importlib.import_module(file)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise ConfigError(f"{setting}: importing {file} raised {error!r}.") from None
    if module is None:
        raise ConfigError(f"{setting}: there is no file {file}.")
    found = getattr(module, attribute, None)
    if not callable(found):
        raise ConfigError(f"{setting}: {file} has no function {attribute}.")
    return found


def sources_behind(name: str) -> Sources:
    """Return the source of an imported `file.py:name`, and of the modules that it imports."""
    path = os.path.abspath(name.rpartition(":")[0])
    if path not in _sources:
        return {}
    return {file: _sources[file] for file in _remember(path, _search_folders(path))}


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
        known = [path for path in files_of(stem) if path in _sources]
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


def _import_file(path: str) -> ModuleType | None:
    """Run a file, unless it has run. Its package runs only if the file imports from it."""
    if not _is_pinned:
        _take_up_edits(_package_of(path) or os.path.dirname(path))
    folders, package = _search_folders(path), _package_of(path)
    _remember(path, folders)
    if path not in _sources:
        return None
    name = f"asyncrl_user_{xxhash.xxh3_64_hexdigest(os.fsencode(path) + _sources[path])}"
    if package is not None:
        name = f"{_private_name_of(os.path.dirname(path), package)}.{name}"
    if name not in sys.modules:
        for folder in folders:
            _offer_modules(folder)
        loader = _SourceLoader(name, path)
        spec = machinery.ModuleSpec(name, loader, origin=path)
        spec.has_location = True
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _package_of(path: str) -> str | None:
    source = _sources.get(path) or _read(path) or b""
    with contextlib.suppress(SyntaxError, ValueError):  # importing the file will report that
        return outermost_package(path, source, lambda x: x in _sources or os.path.isfile(x))
    return None


def _search_folders(path: str) -> list[str]:
    """List where a file's absolute imports are looked for: beside it, and beside its package."""
    return [os.path.dirname(each) for each in (path, _package_of(path)) if each]


def _private_name_of(folder: str, package: str) -> str:
    """Return a folder's name as a package, under a root that no installed package can shadow."""
    is_importable = files_of(package)[0] in _sources and "." not in os.path.basename(package)
    root = os.path.dirname(package) if is_importable else package
    name = f"asyncrl_user_{xxhash.xxh3_64_hexdigest(os.fsencode(root))}"
    if name not in sys.modules:
        spec = machinery.ModuleSpec(name, None)
        spec.submodule_search_locations = [root]
        sys.modules[name] = importlib.util.module_from_spec(spec)
        _offer_modules(root)
    return ".".join([name, *Path(folder).relative_to(root).parts])


def _offer_modules(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    if not holds_libraries(folder):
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
        _remember(path, [folder])


def _remember(file: str, folders: list[str]) -> set[str]:
    """Read a file, and the modules in these folders that it may import, even inside a function.

    Return the paths of all of them.
    """
    wanted, found = [file], set()
    folders = [folder for folder in folders if not holds_libraries(folder)]
    while wanted:
        path = wanted.pop()
        if path not in found and (source := _sources.get(path) or _read(path)) is not None:
            _sources.setdefault(path, source)
            found.add(path)
            if folders:
                wanted.append(_enclosing_init(path))
                with contextlib.suppress(SyntaxError, ValueError):  # importing it will report that
                    wanted += _imported_files(path, folders)
    return found


def _imported_files(path: str, folders: list[str]) -> Iterator[str]:
    """Yield each path that an import statement of this file could mean."""
    for node in ast.walk(ast.parse(_sources[path])):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        bases, prefix = folders, ""
        if isinstance(node, ast.ImportFrom):
            bases = [os.path.normpath(path + "/.." * node.level)] if node.level else folders
            prefix = f"{node.module}." if node.module else ""
        for parts in [(prefix + alias.name).split(".") for alias in node.names]:
            if parts[0] != "asyncrl":  # a checkout of asyncrl may lie beside the file
                for base, length in itertools.product(bases, range(1, len(parts) + 1)):
                    yield from files_of(os.path.join(base, *parts[:length]))


def _enclosing_init(path: str) -> str:
    """Return the __init__.py of the package that the module at this path is a member of."""
    folder = os.path.dirname(path.removesuffix("/__init__.py"))
    return files_of(folder)[0]


def _known_in(folder: str) -> list[str]:
    return [path for path in list(_sources) if path.startswith(os.path.join(folder, ""))]


def _read(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


def call_setting(setting: str, call: Callable[[], Any]) -> Any:
    """Call the user's function that a setting names, and raise `RunError` if it fails."""
    try:
        return call()
    except Exception:
        raise RunError(f"{setting} failed:\n{traceback.format_exc().strip()}") from None
