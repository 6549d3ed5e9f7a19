"""Inflict faults of every kind on one run, and then audit what it recorded."""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.chaos.faults import DECK, DISK_MIB, FULL_DISK, Fault
from benchmarks.chaos.victim import Victim


def draw_faults(options: argparse.Namespace, can_fill_disk: bool) -> list[Fault]:
    """Shuffle the deck, or with `--only`, take one fault of each kind that was named."""
    deck = [fault for fault in DECK if can_fill_disk or fault.kind != FULL_DISK]
    random.Random(options.seed).shuffle(deck)
    if options.only:
        return [fault for kind in options.only for fault in [x for x in deck if x.kind == kind][:1]]
    return list(itertools.islice(itertools.cycle(deck), options.faults))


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
    parser.add_argument("--faults", type=int, default=len(DECK))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=sorted({x.kind for x in DECK}), metavar="KIND")
    parser.add_argument("--keep", metavar="FOLDER", help="Copy the run and its output here.")
    options = parser.parse_args()
    can_mount = enter_own_mount_namespace()
    faults, recovery_s = draw_faults(options, can_mount), defaultdict(list)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disk, other_disk = scratch / "disk", scratch / "checkpoints"
        disk.mkdir()
        other_disk.mkdir()
        if can_mount:
            subprocess.run(
                ["mount", "-t", "tmpfs", f"-osize={DISK_MIB}m", "none", disk], check=True
            )
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        if options.keep:
            stack.callback(subprocess.run, ["cp", "-a", scratch, options.keep])
        victim = Victim(scratch, disk, other_disk, options.seed)
        stack.callback(lambda: victim.run.kill())
        victim.wait_for_training()
        for number, fault in enumerate(faults, 1):
            print(f"{number:>3} {victim.rule:<5} {fault.kind} {fault.detail}", end="", flush=True)
            began = time.monotonic()
            fault.inflict(victim)
            victim.wait_for_training()
            recovery_s[fault.kind].append(seconds := time.monotonic() - began)
            print(f": training again after {seconds:.0f} s, at step {victim.run.status()['step']}")
        violations, coverage = victim.finish(), victim.coverage()

    for kind, times in sorted(recovery_s.items()):
        print(f"{kind}: {len(times)} times, median {statistics.median(times):.0f} s")
    print("The run had " + ", ".join(f"{count} {name}" for name, count in coverage.items()) + ".")
    print(f"{len(faults)} faults, and no hang (one would have ended this benchmark).")
    for name, count in violations.items():
        print(f"{count} {name}")
    return int(any(violations.values()))


if __name__ == "__main__":
    sys.exit(main())
