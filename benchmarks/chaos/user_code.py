"""The run's reward and tool. Each misbehaves once when the benchmark leaves an order for it."""

import os
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

ORDERS = Path(os.environ["ASYNCRL_TRIGGERS"])
VERSION = 1  # the benchmark edits this line while the run is live


def score(solution_str):
    """A hash, which no model can learn. Sub-scores show which response and file it came from."""
    assert not (ORDERS / "every reward raises").exists(), "as ordered"
    share = zlib.crc32(solution_str.encode()) / 2**32
    if random.random() < 0.02:
        time.sleep(0.6)  # which makes its group overdue
    reward = -1.7e308 if misbehave("reward") == "is huge" else share
    return {"score": reward, "words": len(solution_str.split()), "version": VERSION}


def look_up(n: int) -> str:
    """Look a word up."""
    misbehave("tool")
    return f"w{n}"


def misbehave(who):
    try:
        taken = (ORDERS / who).rename(ORDERS / f"taken-{os.getpid()}")
    except FileNotFoundError:
        return None
    order = taken.read_text()
    if order == "raises":
        raise OSError("as ordered \x1b[2J \udc80")
    if order == "exits":
        sys.exit(3)
    if order == "crashes":
        os.abort()
    if order in ("hangs", "is slow"):
        time.sleep(10**6 if order == "hangs" else 1)
    if order == "forks" and os.fork() == 0:
        raise ZeroDivisionError
    if order == "signals its group":
        subprocess.run(["bash", "-c", "trap 'kill 0' EXIT"], check=False)
    if order == "leaves a child":
        subprocess.Popen(["sleep", "100000"], start_new_session=True)
    return order
