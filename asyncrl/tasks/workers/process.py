"""A worker is one process that loads a user's function and answers calls to it."""

import asyncio
import contextlib
import functools
import inspect
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

MAX_ERROR_CHARACTERS = 4000

# A loader runs in the worker, and gives the function to call.
FunctionLoader = Callable[[], Callable[[Any], Any]]


@dataclass(frozen=True)
class CallResult:
    """A call's result holds the function's value, or else the text of its error."""

    value: Any = None
    error: str | None = None
    retries: int = 0


class Worker:
    """A worker runs one call at a time. It is killed, with its children, if a call overruns."""

    def __init__(self, load: FunctionLoader) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(load, theirs))
        self._process.start()
        self.is_usable = True
        theirs.close()

    def wait_until_loaded(self, timeout_s: float) -> CallResult:
        outcome = self._exchange(lambda: None, timeout_s, f"did not load within {timeout_s:g} s")
        if outcome.error is not None:
            self.kill()
        return outcome

    def call(self, job: Any, timeout_s: float, setting: str) -> CallResult:
        overrun = f"gave no result within {setting}={timeout_s:g}"
        return self._exchange(lambda: self._pipe.send(job), timeout_s, overrun)

    def kill(self) -> None:
        self.is_usable = False
        doomed: list[Any] = []
        if self._process.is_alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                doomed = psutil.Process(self._process.pid).children(recursive=True)
        for process in [self._process, *doomed]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _exchange(self, send: Callable[[], None], timeout_s: float, overrun: str) -> CallResult:
        # The poll's timeout is not enough, because sending much to a frozen process blocks.
        timer = threading.Timer(timeout_s, self.kill)
        timer.daemon = True
        timer.start()
        try:
            send()
            if self._pipe.poll(timeout_s):
                return self._pipe.recv()
            what_happened = overrun
        except (EOFError, OSError):
            what_happened = "died" if self.is_usable else overrun
        finally:
            timer.cancel()
        self.kill()
        return CallResult(error=f"The function's process {what_happened}.")


def awaited_result(result: Any) -> Any:
    """Return a function's result, after running it to its end if the function was `async def`."""
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop of all calls, since users keep HTTP sessions that belong to it."""
    return asyncio.new_event_loop()


def _work(load: FunctionLoader, pipe: Connection) -> None:
    # The default here would be spawn, whose children cannot import the user's file by our name.
    multiprocessing.set_start_method("fork", force=True)
    os.dup2(2, 1)  # what a user's function prints must not mix with a command's JSON
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        loaded = _attempt(load)
        pipe.send(CallResult(error=loaded.error))
        while True:
            pipe.send(_attempt(loaded.value, pipe.recv()))


def _attempt(function: Callable[..., Any], *arguments: Any) -> CallResult:
    try:
        return CallResult(function(*arguments))
    except Exception:
        return CallResult(error=traceback.format_exc()[-MAX_ERROR_CHARACTERS:])
