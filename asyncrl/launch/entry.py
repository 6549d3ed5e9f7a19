"""The program that every role's process runs. Its `RoleSpec` comes by standard input."""

import errno
import faulthandler
import functools
import gc
import importlib
import os
import resource
import shutil
import signal
import sys
import threading
import traceback

import msgspec

from asyncrl.config import load_config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.signals import DUMP_STACKS, STOP_SIGNALS, handle_stop_signals
from asyncrl.records.folder import RunFolder
from asyncrl.records.terminal import as_text
from asyncrl.role import Role, RoleSpec
from asyncrl.tasks.user_code import pin_sources
from asyncrl.wire.heartbeat import HeartbeatSender

OPEN_FILES = 2**16
FULL_BELOW_BYTES = 2**20


def run_role(spec: RoleSpec) -> int:
    """Run one role in this process, and return its exit code."""
    gc.disable()  # until the role is ready: collecting would take a fifth of the time to import
    # A rollouter has a socket for each running response, and login nodes often allow 1,024 files.
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, OPEN_FILES)), most))
    folder = RunFolder(spec.run_dir)
    key = folder.key.read_bytes()
    stacks = spec.stacks_file.open("w")
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS, stacks, all_threads=True)
    heartbeat = HeartbeatSender(spec.name, spec.attempt, spec.driver, key)
    threading.excepthook = functools.partial(_end_with_thread, spec, heartbeat)
    # Schedulers signal every process of a job. The driver must still be able to checkpoint.
    handle_stop_signals(lambda *_: setattr(heartbeat, "wants_stop", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # Ray's processes block them
    print(f"{spec.name} starts as process {os.getpid()} on {os.uname().nodename}", flush=True)
    try:
        if folder.sources.exists():  # the doctor's probes run none of the user's code
            pin_sources(folder.sources)
        config = load_config(spec.settings).in_mode(spec.mode).freeze()
        # An environment's scripts share the rollouter's process group, and theirs mean no stop.
        if spec.kind == "rollout" and any(task.env.driver for task in config.tasks()):
            handle_stop_signals(lambda *_: None)
        importlib.import_module(spec.module).main(Role(spec, config, folder, key, heartbeat))
        return 0
    except BaseException as error:
        heartbeat.fail(*judge_error(error, spec.staging_dir))
        traceback.print_exc()
        return 1
    finally:
        heartbeat.close()


def _end_with_thread(
    spec: RoleSpec, heartbeat: HeartbeatSender, death: threading.ExceptHookArgs
) -> None:
    """End the role at once if one of our threads has died. A user's or a library's may die."""
    modules = [x.f_globals.get("__name__", "") for x, _ in traceback.walk_tb(death.exc_traceback)]
    began_in = next((name for name in modules if name != "threading"), "")
    if death.exc_value is None or not began_in.startswith("asyncrl."):
        threading.__excepthook__(death)
        return
    try:
        heartbeat.fail(*judge_error(death.exc_value, spec.staging_dir))
        heartbeat.close()
        threading.__excepthook__(death)
    finally:
        os._exit(1)


def judge_error(error: BaseException, staging_dir: str) -> tuple[str, bool]:
    """Return what to tell the user, and whether a restart would only run into it again."""
    if isinstance(error, RunError | ConfigError):
        return as_text(str(error)), True
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        shared = shutil.disk_usage(staging_dir)  # a failed write does not name its file
        if shared.total and shared.free < FULL_BELOW_BYTES:
            return (
                f"/dev/shm is full: it holds {shared.total / 2**30:,.2f} GiB, and weights are "
                "staged there. Free it, or make it larger (in Docker, with --shm-size).",
                True,
            )
        advice = "Make room, and run the same command again."
        return as_text(f"The disk is full ({error}). {advice}"), True
    return as_text("".join(traceback.format_exception(error, limit=-6)).strip()[-6000:]), False


if __name__ == "__main__":
    code = 1
    try:
        code = run_role(msgspec.json.decode(sys.stdin.buffer.read(), type=RoleSpec))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # a normal exit would wait for threads that may be stuck in a collective
