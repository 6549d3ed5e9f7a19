"""This module says what a call of a user's function gives, and how it travels between processes."""

import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

MAX_ERROR_CHARACTERS = 4000

# A loader runs in the worker, and gives the function to call.
FunctionLoader = Callable[[], Callable[[Any], Any]]


@dataclass(frozen=True)
class CallResult:
    """A call's result holds the function's value, or else the text of its error."""

    value: Any = None
    error: str | None = None
    retries: int = 0


def error_text(error: BaseException) -> str:
    """Return the end of an error's traceback, with lone surrogates written as escapes."""
    text = "".join(traceback.format_exception(error))
    return text.encode(errors="backslashreplace").decode()[-MAX_ERROR_CHARACTERS:]


def pack(call_id: int, content: Any) -> bytes:
    """Return a message. Its content is pickled apart, so that bad content spoils no other."""
    return pickle.dumps((call_id, pickle.dumps(content)))


def read_message(stream: BinaryIO) -> tuple[int, bytes]:
    """Return the next message's call id and its pickled content, or raise EOFError."""
    try:
        return pickle.load(stream)
    except pickle.UnpicklingError:  # its sender died halfway
        raise EOFError from None
