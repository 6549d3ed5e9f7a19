"""A host is the object in a worker that runs tools. This module says what all hosts offer."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

MAX_RESULT_CHARACTERS = 2**20


class ToolStatus(Enum):
    ANSWERED = auto()
    FAILED = auto()  # The model may have caused this, so it is told.
    LOST = auto()  # The model is told, and the worker must be replaced.
    UNAVAILABLE = auto()  # This is no fault of the model, so it is not told.


@dataclass(frozen=True)
class ToolResult:
    text: str
    status: ToolStatus = ToolStatus.ANSWERED


class ToolsUnavailable(RuntimeError):
    """An episode cannot use its tools, which is no fault of the model."""


class ToolHost(Protocol):
    """Making a host imports what it needs. `open` then makes its instance or its session."""

    def open(self, row: Any) -> None: ...

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult: ...

    def close(self) -> None: ...


HostMaker = Callable[[], ToolHost]  # It is pickled, and called in the worker.


def load_host(make: HostMaker) -> Callable[[Callable[[ToolHost], Any]], Any]:
    """Return a worker's function, whose jobs are made with `operator.methodcaller`."""
    host = make()
    return lambda job: job(host)
