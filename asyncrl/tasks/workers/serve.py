"""This is the program of a worker's process: it loads a user's function, and answers calls."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from asyncrl.tasks import user_code
from asyncrl.tasks.workers import keeper
from asyncrl.tasks.workers.calls import CallResult, FunctionLoader, error_text, pack, read_message


def main(owner: int, socket: int) -> NoReturn:
    """Answer the users' sources, then the loader, and then one job after another."""
    keeper.fork_worker(owner, socket)
    _survive_signals()
    _keep_from_children(socket)
    # A spawned child could not import the user's file by our name.
    multiprocessing.set_start_method("fork", force=True)
    sys.stdout = sys.stderr  # which holds back no line that a kill would lose
    worker, functions = os.getpid(), []
    requests, replies = (open(socket, mode, closefd=False) for mode in ("rb", "wb"))  # noqa: SIM115

    def answer(function: Callable[[Any], Any]) -> None:
        call_id, request = read_message(requests)
        try:
            value = function(pickle.loads(request))
            if os.getpid() != worker:
                _exit(None)
            reply = pack(call_id, CallResult(value))
        except BaseException as error:
            if os.getpid() != worker:
                _exit(error)
            reply = pack(call_id, CallResult(error=error_text(error)))
        replies.write(reply)
        replies.flush()

    def load(loader: FunctionLoader) -> user_code.Sources:
        functions.append(loader())
        return user_code.known_sources()

    with contextlib.suppress(EOFError, ConnectionError):
        answer(user_code.use_sources)
        answer(load)
        while functions:
            answer(functions[0])
    _exit(None)


def _exit(error: BaseException | None) -> NoReturn:
    """End this process with the code that Python would give it, without waiting for threads."""
    code = 1
    try:
        if error is None:
            code = 0
        elif isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
        else:
            traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(code)


def _survive_signals() -> None:
    """Outlive what a script sends to its whole group. Children still end on those signals."""

    def ignore(*_: object) -> None:
        """Do nothing. Unlike SIG_IGN, a handler is not passed on to other programs."""

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, keeper.SURVIVED)

    def restore() -> None:
        for number in keeper.SURVIVED:
            if signal.getsignal(number) is ignore:
                usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                signal.signal(number, usual)
        unblock()

    for number in keeper.SURVIVED:
        signal.signal(number, ignore)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.register_at_fork(
        # A signal that reached a new child before `restore` would be lost.
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, keeper.SURVIVED),
        after_in_parent=unblock,
        after_in_child=restore,
    )


def _keep_from_children(socket: int) -> None:
    """Let no child read a call, write a reply, or hold the socket open after the worker's death."""
    worker = os.getpid()

    def drop() -> None:
        if os.getppid() == worker:  # in later generations the number may mean another file
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), socket, inheritable=False)

    os.set_inheritable(socket, False)
    os.register_at_fork(after_in_child=drop)
