"""This module finds the tools in the functions and classes of `env.tools`, and hosts them."""

import inspect
import json
from collections.abc import Callable
from types import MethodType
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.tasks.tools.host import MAX_RESULT_CHARACTERS, ToolResult
from asyncrl.tasks.user_code import import_name
from asyncrl.tasks.workers.process import awaited_result


def tools_in(entry: str) -> dict[str, Callable[..., Any]]:
    """Return an entry's tools by name. Methods are bound to no instance, so they only describe."""
    found = import_name("env.tools", entry)
    if not inspect.isclass(found):
        return {_name_in(entry): found}
    try:
        inspect.signature(found).bind(**_arguments_for(found, row={}))
    except TypeError as error:
        raise ConfigError(
            f"env.tools: the constructor of {_name_in(entry)} can be given only row: {error}."
        ) from None
    tools: dict[str, Callable[..., Any]] = {}
    for name, method in inspect.getmembers(found, inspect.isroutine):
        if callable(method) and not name.startswith("_") and name != "close":
            takes_no_self = isinstance(
                inspect.getattr_static(found, name), staticmethod | classmethod
            )
            tools[name] = method if takes_no_self else MethodType(method, found)
    if not tools:
        raise ConfigError(f"env.tools: the class {_name_in(entry)} has no public method to call.")
    return tools


class FunctionHost:
    """This host runs the plain functions among the entries, for any episode."""

    def __init__(self, entries: list[str]) -> None:
        self._entries = {entry: import_name("env.tools", entry) for entry in entries}
        self._functions = {
            _name_in(entry): found
            for entry, found in self._entries.items()
            if not inspect.isclass(found)
        }

    def owners(self) -> dict[str, str | None]:
        """Map each tool's name to the entry of its class, or to None if it is a plain function."""
        return {
            name: entry if inspect.isclass(found) else None
            for entry, found in self._entries.items()
            for name in tools_in(entry)
        }

    def open(self, row: Any) -> None:
        """Do nothing, because functions have no state for an episode."""

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return _result_of(self._functions[name], arguments)

    def close(self) -> None:
        """Do nothing, because nothing was opened."""


class InstanceHost:
    """This host runs the methods of one instance of a class, for one episode."""

    def __init__(self, entry: str) -> None:
        self._class = import_name("env.tools", entry)
        self._instance: Any = None

    def open(self, row: Any) -> None:
        self._instance = self._class(**_arguments_for(self._class, row))

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return _result_of(getattr(self._instance, name), arguments)

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            awaited_result(self._instance.close())


def _name_in(entry: str) -> str:
    return entry.rpartition(":")[2]


def _arguments_for(tool_class: type, row: Any) -> dict[str, Any]:
    return {"row": row} if "row" in inspect.signature(tool_class).parameters else {}


def _result_of(function: Callable[..., Any], arguments: dict[str, Any]) -> ToolResult:
    result = awaited_result(function(**arguments))
    if not isinstance(result, str):
        result = json.dumps(result, ensure_ascii=False, default=str)
    return ToolResult(result[:MAX_RESULT_CHARACTERS])
