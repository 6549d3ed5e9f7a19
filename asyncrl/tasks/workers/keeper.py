"""The keeper is a worker's parent, and ends the worker together with all that it has started.

It runs none of the user's code, so it can act while a call holds the interpreter, and after the
worker or the pool's process has died. Orphans are handed to it, whatever their group or session.
"""

import contextlib
import ctypes
import os
import signal

import psutil

END = signal.SIGALRM  # the pool sends this, since schedulers send the usual signals to everyone
SURVIVED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
HELD = (*SURVIVED, END, signal.SIGCHLD)  # blocked in the keeper, from before it starts
CHECK_OWNER_EVERY_S = 0.2
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def fork_worker(owner: int, socket: int) -> None:
    """Return in a new worker, which leads a process group. This process stays as its keeper."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # it may have been inherited as ignored
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    if (worker := os.fork()) == 0:
        os.setpgid(0, 0)
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    try:
        os.close(socket)
        _wait_for_the_end(owner, worker)
    finally:
        _end_descendants(worker)
        os._exit(0)


def _wait_for_the_end(owner: int, worker: int) -> None:
    while os.getppid() == owner:
        caught = signal.sigtimedwait([END, signal.SIGCHLD], CHECK_OWNER_EVERY_S)
        if caught and caught.si_signo == END:
            return
        # The worker is not reaped yet, so that no other group can take its number.
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == worker:
                return
            os.waitpid(ended.si_pid, 0)


def _end_descendants(worker: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    os.kill(worker, signal.SIGKILL)  # It may have left its group, or not have made it yet.
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            # Most workers leave nothing behind, so they need no search through all processes.
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
