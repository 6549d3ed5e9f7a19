"""Train a tiny model for thousands of steps, and show whether anything keeps growing."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from tests.support.audit import audit
from tests.support.live_run import LiveRun
from tests.support.tiny import make_task

PARTS = 5
ROWS = 100


def measure(run: LiveRun) -> dict[str, float]:
    status = run.status()
    names = {role["pid"]: role["name"] for role in status["roles"]} | {run.driver.pid: "driver"}
    figures: dict[str, float] = defaultdict(float)
    for process in run.processes():
        name = names.get(process.pid, "helpers")
        figures[f"{name}, MB"] += process.memory_info().rss / 1e6
        figures["open files"] += process.num_fds()
        figures["threads"] += process.num_threads()
    figures["groups in the queue"] = status["groups"]["running"] + status["groups"]["ready"]
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    readings = defaultdict(lambda: [[] for _ in range(PARTS)])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = [
            *make_task(scratch / "task", ROWS),
            f"run.steps={options.steps}",
            f"data.eval={scratch / 'task' / 'data.jsonl'}",
            "eval.every_steps=250",
            "checkpoint.every_steps=50",
            "staleness.max_lag=3",
            "learner.lr=1e-6",  # so low that rewards keep varying, and the learner keeps working
        ]
        run = LiveRun(scratch / "run", [*settings, *options.overrides])
        try:
            run.wait_for_step(1)
            while (step := run.status()["step"]) < options.steps and run.driver.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for figure, value in measure(run).items():
                        readings[figure][step * PARTS // options.steps].append(value)
                time.sleep(1)
            if run.driver.wait() != 0:
                raise RuntimeError(run.output[-3000:])
        finally:
            run.kill()
        violations = sum(audit(run.folder, ROWS).values())

    ends = [options.steps * (part + 1) // PARTS for part in range(PARTS)]
    print(f"{'median up to step':<22}" + "".join(f"{end:>9}" for end in ends))
    for figure, parts in sorted(readings.items()):
        medians = [statistics.median(part or [float("nan")]) for part in parts]
        print(f"{figure:<22}" + "".join(f"{median:>9.1f}" for median in medians))
    print(f"{violations} violations in the audit")
    return int(violations > 0)


if __name__ == "__main__":
    raise SystemExit(main())
