"""A forker makes workers by forking, which is far cheaper than starting an interpreter for each.

Its process has imported what workers need, but never runs the user's code. So each worker still
imports that code by itself, and shares no connection, thread or random state with another.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import subprocess
import threading
import traceback
from collections.abc import Sequence

import psutil

from asyncrl.tasks.workers import keeper, serve
from asyncrl.tasks.workers.process import EXIT_WAIT_S, LONGEST_WAIT_S, WorkerError, start_python


class Forker:
    """Any thread may ask a forker for a worker. All its workers end when its process does."""

    def __init__(self, modules: Sequence[str], start_s: float) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(min(start_s, LONGEST_WAIT_S))
        self._lock = threading.Lock()
        with theirs:
            self._process = start_python(__name__, theirs, *modules)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, theirs: socket.socket) -> "_ForkedKeeper":
        """Make a worker that answers on this socket, and return its keeper."""
        with self._lock:
            try:
                socket.send_fds(self._socket, [b"?"], [theirs.fileno()])
                answer = self._socket.recv(1024).decode() or "The forking process has ended."
            except OSError as error:
                self._process.kill()  # Its late answer would be taken for the next one.
                answer = repr(error)
        with contextlib.suppress(ValueError, psutil.Error):
            return _ForkedKeeper(int(answer))
        raise WorkerError(f"A worker could not be forked. {answer}")

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_WAIT_S)
        self._socket.close()


class _ForkedKeeper:
    """This keeper is no child of ours. psutil tells it from a later process with the same id."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def wait(self, timeout_s: float) -> None:
        with contextlib.suppress(psutil.TimeoutExpired):
            if self._process.is_running():
                self._process.wait(timeout_s)


def main(owner: int, descriptor: int, *modules: str) -> None:
    """Fork a worker for each socket that arrives, and answer with the id of its keeper."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A collection in a worker would otherwise copy all the memory that it shares.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the keepers.
    forker, requests = os.getpid(), socket.socket(fileno=descriptor)
    requests.settimeout(keeper.CHECK_OWNER_EVERY_S)
    while os.getppid() == owner:
        try:
            _, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        except TimeoutError:
            continue
        if not descriptors:
            return
        try:
            answer = str(os.fork())
        except OSError as error:
            answer = repr(error)
        if answer == "0":
            requests.close()
            _become_keeper(forker, descriptors[0])
        os.close(descriptors[0])
        requests.send(answer.encode())


def _become_keeper(forker: int, descriptor: int) -> None:
    try:
        serve.main(forker, descriptor)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
