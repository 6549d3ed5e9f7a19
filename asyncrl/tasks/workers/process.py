"""A worker is one process that loads a user's function and answers calls to it."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Protocol

from asyncrl.tasks.user_code import Sources
from asyncrl.tasks.workers import keeper
from asyncrl.tasks.workers.calls import CallResult, FunctionLoader, error_text, pack, read_message

__all__ = ["CallResult", "Worker", "WorkerError", "awaited_result"]

EXIT_WAIT_S = 10
GROW_AGAIN_AFTER_S = 30  # This pause follows when an extra worker could not start.
LONGEST_WAIT_S = 1e9  # a socket takes no infinite timeout
SERVER = "asyncrl.tasks.workers.serve"
PROGRAM = """import sys
_, owner, socket, *sys.path = sys.argv
del sys.argv[1:]
from {module} import main
main(int(owner), int(socket), *{arguments!r})"""


class WorkerError(RuntimeError):
    """A worker could not be started, which is no fault of any call."""


class KeeperProcess(Protocol):
    """This is the part of `subprocess.Popen` by which a worker's keeper is controlled."""

    def send_signal(self, sig: int, /) -> None: ...

    def wait(self, timeout: float, /) -> object: ...


def start_python(module: str, theirs: socket.socket, *arguments: str) -> subprocess.Popen[bytes]:
    """Run a module's `main` in a new interpreter, with this process's id and the socket."""
    program = PROGRAM.format(module=module, arguments=arguments)
    words = map(str, [os.getpid(), theirs.fileno(), *sys.path])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, keeper.HELD)
    try:
        return subprocess.Popen(
            [sys.executable, "-c", program, *words],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a user's function prints must not mix with a command's JSON
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Worker:
    """A worker runs one call at a time. It is killed, with its descendants, if a call overruns.

    One thread makes the calls and closes the worker. Any thread may end it.
    """

    def __init__(self, fork: Callable[[socket.socket], KeeperProcess] | None = None) -> None:
        """Start the worker in a new interpreter, or else with the `fork` method of a `Forker`."""
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._call_ids = itertools.count()
        self.is_usable = True
        with theirs:
            theirs.setblocking(True)  # whatever default timeout the user's code has set
            self._keeper: KeeperProcess = fork(theirs) if fork else start_python(SERVER, theirs)

    def load(self, loader: FunctionLoader, sources: Sources, timeout_s: float) -> CallResult:
        """Load the function from these sources. The result's value is all the sources it used.

        Raise WorkerError if the process does not get as far as the user's code.
        """
        started = self._exchange(sources, timeout_s, f"did not answer within {timeout_s:g} s")
        if started.error is not None:
            raise WorkerError(f"A worker failed to start. {started.error}")
        loaded = self._exchange(loader, timeout_s, f"did not load within {timeout_s:g} s")
        if loaded.error is not None:
            self.kill()
        return loaded

    def call(self, job: Any, timeout_s: float, setting: str) -> CallResult:
        return self._exchange(job, timeout_s, f"gave no result within {setting}={timeout_s:g}")

    def begin_to_kill(self) -> None:
        self.is_usable = False
        self._keeper.send_signal(keeper.END)
        self._keeper.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """End the worker and its descendants, and wait until they are gone."""
        self.begin_to_kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(EXIT_WAIT_S)

    def close(self) -> None:
        self.kill()
        self._replies.close()
        self._socket.close()

    def _exchange(self, content: Any, timeout_s: float, overrun: str) -> CallResult:
        call_id = next(self._call_ids)
        try:
            request = pack(call_id, content)
        except Exception as error:
            return CallResult(error=error_text(error))
        try:
            self._socket.settimeout(min(timeout_s, LONGEST_WAIT_S))
            self._socket.sendall(request, socket.MSG_NOSIGNAL)
            answered_id, reply = read_message(self._replies)
            if answered_id == call_id:
                return _unpickled(reply)
            what_happened = "answered another call"
        except TimeoutError:
            what_happened = overrun
        except (EOFError, OSError):
            what_happened = "died"
        self.kill()
        return CallResult(error=f"The function's process {what_happened}.")


def _unpickled(reply: bytes) -> CallResult:
    try:
        return pickle.loads(reply)
    except Exception as error:
        return CallResult(error=error_text(error))


def awaited_result(result: Any) -> Any:
    """Return a function's result, after running it to its end if the function was `async def`."""
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop of all calls, since users keep HTTP sessions that belong to it."""
    return asyncio.new_event_loop()
