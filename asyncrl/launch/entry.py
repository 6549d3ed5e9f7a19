"""The program that every role's process runs. Its `RoleSpec` comes by standard input."""

import errno
import faulthandler
import gc
import importlib
import os
import resource
import signal
import sys
import traceback

import msgspec

from asyncrl.config import load_config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.signals import DUMP_STACKS, STOP_SIGNALS
from asyncrl.records.folder import RunFolder
from asyncrl.role import Role, RoleSpec
from asyncrl.wire.heartbeat import HeartbeatSender

OPEN_FILES = 2**16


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
    for number in STOP_SIGNALS:
        # Schedulers signal every process of a job. The driver must still be able to checkpoint.
        signal.signal(number, lambda *_: setattr(heartbeat, "wants_stop", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # Ray's processes block them
    print(f"{spec.name} starts as process {os.getpid()} on {os.uname().nodename}", flush=True)
    try:
        config = load_config(spec.settings).in_mode(spec.mode).freeze()
        importlib.import_module(spec.module).main(Role(spec, config, folder, key, heartbeat))
        return 0
    except BaseException as error:
        heartbeat.fail(*_judge(error))
        traceback.print_exc()
        return 1
    finally:
        heartbeat.close()


def _judge(error: BaseException) -> tuple[str, bool]:
    """What to tell the user, and whether a restart would only run into it again."""
    if isinstance(error, RunError | ConfigError):
        return str(error), True
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error}). Make room, and run the same command again.", True
    return "".join(traceback.format_exception(error, limit=-6)).strip()[-6000:], False


if __name__ == "__main__":
    code = 1
    try:
        code = run_role(msgspec.json.decode(sys.stdin.buffer.read(), type=RoleSpec))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # a normal exit would wait for threads that may be stuck in a collective
