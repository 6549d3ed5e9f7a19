"""The quickstart's work in asyncrl, and then in TRL's GRPOTrainer on the same cores."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl import load_config
from asyncrl.commands.bench.matmul import machine_rate
from asyncrl.commands.bench.measure import work_of
from asyncrl.launch.environment import HUGE_PAGES
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.records.files import read_rows
from asyncrl.tasks.data import arithmetic
from benchmarks.memory import Peak, run_watched

GOAL, WINDOW = 0.6, 5  # the mean reward of so many steps


class Result(NamedTuple):
    name: str
    times: list[float]  # at the end of each step, since the start of the first
    rewards: list[float]
    lengths: list[float]
    outside_s: float  # before the first step, and after the last
    memory: Peak

    @property
    def steps_to_goal(self) -> int | None:
        for step in range(WINDOW, len(self.rewards) + 1):
            if statistics.mean(self.rewards[step - WINDOW : step]) >= GOAL:
                return step
        return None

    @property
    def seconds_to_goal(self) -> float:
        return self.times[self.steps_to_goal - 1] if self.steps_to_goal else float("inf")


def run_asyncrl(checked: CheckedRun, settings: list[str]) -> Result:
    began = time.monotonic()
    memory = run_watched([sys.executable, "-m", "asyncrl", "train", *settings], dict(os.environ))
    seconds, rows = time.monotonic() - began, read_rows(checked.folder.metrics)
    series = [[row[key] for row in rows] for key in ("time_s", "reward/mean", "tokens/response")]
    return Result("asyncrl", *series, seconds - rows[-1]["time_s"], memory)


def run_trl(checked: CheckedRun, rows: list[dict[str, Any]], micro_batch: int) -> Result:
    config, folder = checked.config, checked.folder.root
    ledger = sorted(read_rows(checked.folder.ledger), key=lambda entry: entry["group"])
    work = {
        "model": checked.model.weights,
        "rows": [rows[entry["row"]] for entry in ledger],  # the same prompts, in the same order
        "steps": config.run.steps,
        "seed": config.run.seed,
        "prompts": config.batch.prompts,
        "samples": config.batch.samples_per_prompt,
        "max_new_tokens": config.rollout.max_new_tokens,
        "temperature": config.rollout.temperature,
        "lr": config.learner.lr,
        "micro_batch": micro_batch,
        "goal": [GOAL, WINDOW],
    }
    (folder / "work.json").write_text(json.dumps(work))
    script = Path(__file__).with_name("trl_baseline.py")
    command = [os.environ["TRL_PYTHON"], script, folder / "work.json", folder / "trl.json"]
    # All cores, and the huge pages that asyncrl asks for too.
    tuning = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))} | HUGE_PAGES
    began = time.monotonic()
    memory = run_watched(command, os.environ | tuning | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    found = json.loads((folder / "trl.json").read_text())
    return Result(**found, outside_s=time.monotonic() - began - found["times"][-1], memory=memory)


def show_profile(checked: CheckedRun, seconds: float) -> None:
    peak, steps = machine_rate("cpu", "float32"), checked.config.run.steps
    for shares, counted in ((True, "once for a group"), (False, "for each response")):
        rate = sum(work_of(checked, step + 1, shares).flops for step in range(steps)) / seconds
        print(f"With the prompt {counted}: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the rate")
    print(f"The machine's matmul rate is {peak / 1e9:.0f} GFLOP/s.")
    totals: dict[str, float] = defaultdict(float)
    for span in read_rows(checked.folder.timeline):
        totals[span["activity"]] += span["seconds"]
        totals["fetching"] += span.get("fetch_s", 0)
    parts = ", ".join(f"{name} {total / steps:.2f}" for name, total in totals.items())
    print(f"A step of {seconds / steps:.2f} s has: {parts}", flush=True)


def show(results: list[Result], steps: int) -> None:
    print(f"Over the {steps} steps that both ran:")
    print("| | s/step | tokens/response | to the goal | outside steps | peak PSS | with /dev/shm |")
    for x in results:
        goal = f"{x.steps_to_goal} steps, {x.seconds_to_goal:.0f} s" if x.steps_to_goal else "never"
        print(
            f"| {x.name} | {x.times[steps - 1] / steps:.2f} "
            f"| {statistics.mean(x.lengths[:steps]):.1f} | {goal} | {x.outside_s:.0f} s "
            f"| {x.memory.pss / 1e9:.2f} GB | {x.memory.with_files / 1e9:.2f} GB |",
            flush=True,
        )


def task_of(gsm8k: Path | None) -> tuple[list[dict[str, Any]], list[str]]:
    if gsm8k is None:
        return arithmetic.rows(held_out=False), []
    rows = [{"prompt": row["question"], "answer": row["answer"]} for row in read_rows(gsm8k)]
    return rows, [f"data.train={gsm8k.absolute()}", "rollout.max_new_tokens=128"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="TRL stops earlier, at the goal")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--gsm8k", type=Path, help="its train.jsonl, in place of the arithmetic")
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="responses in a pass")
    parser.add_argument("--alone", action="store_true", help="only asyncrl, and its profile")
    options = parser.parse_args()
    rows, common = task_of(options.gsm8k)
    common += [f"run.steps={options.steps}", "eval.every_steps=0", "run.device=cpu"]
    pairs, speedups = [], []
    for seed in options.seeds:
        print(f"\nSeed {seed}")
        with tempfile.TemporaryDirectory() as scratch:
            settings = [*common, f"run.seed={seed}", f"run.dir={scratch}/run"]
            checked = preflight(load_config(None, settings))
            results = [run_asyncrl(checked, settings)]
            show_profile(checked, results[0].times[-1])
            results += [] if options.alone else [run_trl(checked, rows, options.trl_micro_batch)]
        steps = len(results[-1].times)
        show(results, steps)
        pairs.append(results)
        speedups.append(results[-1].times[steps - 1] / results[0].times[steps - 1])
    if options.alone:
        return
    ours, theirs = zip(*pairs, strict=True)
    to_goal = [statistics.median(x.seconds_to_goal for x in side) for side in (ours, theirs)]
    memory = [max(x.memory.pss for x in side) for side in (ours, theirs)]
    print(f"\nasyncrl trains {statistics.median(speedups):.2f}x as many responses a second,")
    if min(to_goal) < float("inf"):
        print(f"takes {to_goal[0]:.0f} s to a reward of {GOAL} where TRL takes {to_goal[1]:.0f} s,")
    print(f"and peaks at {memory[0] / memory[1]:.2f}x the PSS.")


if __name__ == "__main__":
    main()
