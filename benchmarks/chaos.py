"""Kill and freeze every part of one run, fill its disk, and then audit what it recorded."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support.audit import audit
from tests.support.live_run import LiveRun
from tests.support.tiny import make_task
from tests.support.triggers import Triggers

ROWS = 10
MAX_LAG = 2
FROZEN_S = 4
DISK_MIB = 512
HANG_S = 180
TARGETS = ["driver", "queue", "learner-0", "learner-1", "rollout-0", "rollout-1"]
PHASES = ["sampling", "training", "publishing", "saving", "committing"]
FULL_DISK = ("disk", "full", "saving")
SETTINGS = [
    "learner.pipeline_parallel=2",
    "rollout.replicas=2",
    "rollout.max_new_tokens=40",
    "rollout.chunk_tokens=4",
    "learner.lr=1e-5",  # so low that the rewards keep varying, and the learner keeps working
    f"staleness.max_lag={MAX_LAG}",
    "checkpoint.every_steps=4",
    "eval.every_steps=10",
    f"faults.frozen_s={FROZEN_S}",
    "faults.max_restarts=1000",
]

Fault = tuple[str, str, str]  # target, signal, phase


class Chaos:
    def __init__(self, scratch: Path, disk: Path, seed: int) -> None:
        self.chance = random.Random(seed)
        self.disk = disk
        self.triggers = Triggers(scratch / "triggers")
        evaluation = f"data.eval={scratch / 'task' / 'data.jsonl'}"
        self.settings = [*make_task(scratch / "task", ROWS), *SETTINGS, evaluation]
        self.left_behind = 0
        self.needless_restarts = 0
        self.start()

    def start(self, steps: int = 10**6) -> None:
        settings = [*self.settings, f"run.steps={steps}"]
        self.run = LiveRun(
            self.disk / "run", settings, self.triggers.environment, self.triggers.folder
        )

    def wait_for_driver(self, code: int) -> None:
        if self.run.driver.wait(HANG_S) != code:
            raise RuntimeError(f"Expected exit code {code}:\n{self.run.output[-3000:]}")
        self.left_behind += len(self.run.leftovers())

    def wait_for_training(self) -> None:
        self.run.wait_until(self.run.all_ready, HANG_S)
        goal = self.run.status()["step"] + MAX_LAG + self.chance.randint(2, 6)
        self.run.wait_until(lambda: self.run.status()["step"] >= goal, HANG_S)

    def inflict(self, fault: Fault) -> None:
        """Returns when the run trains again. Raises if it hangs."""
        target, name, phase = fault
        run, restarts = self.run, self.run.status()["restarts"]
        if fault == FULL_DISK:
            filler = self.disk / "filler"
            self.triggers.arm(phase, "fill_disk", file=str(filler), at_most_mib=DISK_MIB)
            self.wait_for_driver(1)
            if "The disk is full" not in run.output:
                raise RuntimeError(f"It did not say that the disk is full:\n{run.output[-3000:]}")
            filler.unlink()
            self.start()
        else:
            pid = run.driver.pid if target == "driver" else run.pid(target)
            self.triggers.arm(phase, "signal", pid=pid, signal=signal.Signals[name])
            run.wait_until(lambda: self.triggers.has_fired(phase), HANG_S)
            if target != "driver":
                restarts += 1
                run.wait_until(lambda: run.status()["restarts"] >= restarts, HANG_S)
            elif name == "SIGSTOP":
                time.sleep(FROZEN_S + 1)
                run.driver.send_signal(signal.SIGCONT)
                time.sleep(1)
            else:
                self.wait_for_driver(-signal.SIGKILL)
                self.start()
        self.wait_for_training()
        self.needless_restarts += self.run.status()["restarts"] - (
            restarts if self.run is run else 0
        )

    def finish(self) -> dict[str, int]:
        self.run.driver.terminate()
        self.wait_for_driver(0)
        self.start(steps=self.run.status()["step"] + MAX_LAG + 5)
        self.wait_for_driver(0)
        return audit(self.run.folder, ROWS) | {
            "processes or shared-memory files left": self.left_behind,
            "restarts without a fault": self.needless_restarts,
        }


def draw_faults(count: int, chance: random.Random, can_fill_disk: bool) -> list[Fault]:
    """Every combination comes once before any comes twice, and every 25th fault is a full disk."""
    combinations = list(itertools.product(TARGETS, ["SIGKILL", "SIGSTOP"], PHASES))
    chance.shuffle(combinations)
    signals = itertools.cycle(combinations)
    return [FULL_DISK if can_fill_disk and n % 25 == 2 else next(signals) for n in range(count)]


def enter_own_mount_namespace() -> bool:
    """Run this program again where it may mount a small disk that nobody else sees."""
    if os.environ.get("ASYNCRL_OWN_MOUNTS"):
        return True
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
            command = [*unshare, sys.executable, "-m", "benchmarks.chaos", *sys.argv[1:]]
            os.execvpe("unshare", command, os.environ | {"ASYNCRL_OWN_MOUNTS": "1"})
    print("No mount namespace is to be had here, so no disk is filled.")
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    can_mount = enter_own_mount_namespace()
    recovery_s = defaultdict(list)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disk = scratch / "disk"
        disk.mkdir()
        if can_mount:
            subprocess.run(
                ["mount", "-t", "tmpfs", f"-osize={DISK_MIB}m", "none", disk], check=True
            )
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        chaos = Chaos(scratch, disk, options.seed)
        stack.callback(lambda: chaos.run.kill())
        chaos.wait_for_training()
        for number, fault in enumerate(draw_faults(options.faults, chaos.chance, can_mount), 1):
            print(f"{number:>3} {fault[0]} {fault[1]} during {fault[2]}", end="", flush=True)
            began = time.monotonic()
            chaos.inflict(fault)
            seconds = time.monotonic() - began
            recovery_s[fault[0].partition("-")[0], fault[1]].append(seconds)
            print(f": training again after {seconds:.0f} s, at step {chaos.run.status()['step']}")
        violations = chaos.finish()

    for (target, name), times in sorted(recovery_s.items()):
        print(f"{target} {name}: {len(times)} times, median {statistics.median(times):.0f} s")
    print(f"{options.faults} faults, and no hang (one would have ended this benchmark).")
    for name, count in violations.items():
        print(f"{count} {name}")
    return int(any(violations.values()))


if __name__ == "__main__":
    sys.exit(main())
