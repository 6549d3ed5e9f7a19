"""The quickstart's work in asyncrl, and then in TRL's GRPOTrainer on the same cores."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.data import arithmetic
from benchmarks.audit import read_jsonl


def run_asyncrl(config: asyncrl.Config) -> dict[str, Any]:
    rows = read_jsonl(asyncrl.train(config) / "metrics.jsonl")
    return {
        "name": "asyncrl",
        "seconds": rows[-1]["time_s"],
        "rewards": [row["reward/mean"] for row in rows],
        "lengths": [row["tokens/response"] for row in rows],
    }


def run_trl(config: asyncrl.Config, micro_batch: int, scratch: Path) -> dict[str, Any]:
    rows = arithmetic.rows(held_out=False)
    ledger = sorted(read_jsonl(scratch / "run" / "ledger.jsonl"), key=lambda entry: entry["group"])
    work = {
        "model": config.model.path,
        "rows": [rows[entry["row"]] for entry in ledger],  # the same prompts, in the same order
        "steps": config.run.steps,
        "seed": config.run.seed,
        "prompts": config.batch.prompts,
        "samples": config.batch.samples_per_prompt,
        "max_new_tokens": config.rollout.max_new_tokens,
        "temperature": config.rollout.temperature,
        "lr": config.learner.lr,
        "micro_batch": micro_batch,
    }
    (scratch / "work.json").write_text(json.dumps(work))
    script = Path(__file__).with_name("trl_baseline.py")
    threads = str(len(os.sched_getaffinity(0)))
    subprocess.run(
        [os.environ["TRL_PYTHON"], script, scratch / "work.json", scratch / "result.json"],
        env=os.environ | {"OMP_NUM_THREADS": threads, "HF_HUB_DISABLE_TELEMETRY": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return json.loads((scratch / "result.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=asyncrl.load_config().run.steps)
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="responses in a pass")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"run.dir={scratch}/run", f"run.steps={options.steps}", "eval.every_steps=0"]
        config = asyncrl.load_config(None, [*overrides, "run.device=cpu"])
        ours = run_asyncrl(config)
        theirs = run_trl(config, options.trl_micro_batch, Path(scratch))

    responses = options.steps * config.batch.prompts * config.batch.samples_per_prompt
    print(
        f"\n{'':<12}{'s/step':>8}{'responses/s':>13}{'tokens/response':>17}{'last 5 rewards':>16}"
    )
    for result in (ours, theirs):
        print(
            f"{result['name']:<12}{result['seconds'] / options.steps:>8.1f}"
            f"{responses / result['seconds']:>13.2f}{statistics.mean(result['lengths']):>17.1f}"
            f"{statistics.mean(result['rewards'][-5:]):>16.2f}"
        )
    print(f"asyncrl trains {theirs['seconds'] / ours['seconds']:.2f}x as many responses a second.")


if __name__ == "__main__":
    main()
