"""Cleans up after the driver, however that ends, SIGKILL included.

The driver writes `+N` and `-N` lines as process groups come and go. When its end of the pipe
closes, the groups that are left are killed and the folders named in the arguments are removed.
"""

import contextlib
import os
import shutil
import signal
import sys
import time


def main(folders: list[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    if groups:
        time.sleep(0.3)  # a killed process may still finish creating a file
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1:])
