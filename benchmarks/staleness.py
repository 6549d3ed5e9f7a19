"""The quickstart's task at several staleness bounds, with and without importance weights."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.audit import read_jsonl

LAST_STEPS = 5


def train(folder: Path, overrides: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "asyncrl", "train", *overrides, f"run.dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    rows = read_jsonl(folder / "metrics.jsonl")
    gaps = [row["mismatch/abs_logprob_gap"] for row in rows]
    return {
        "accuracy": read_jsonl(folder / "evals.jsonl")[-1]["reward/mean"],
        "reward": statistics.mean(row["reward/mean"] for row in rows[-LAST_STEPS:]),
        "lag": statistics.mean(row["lag/mean"] for row in rows),
        "gap": statistics.mean(gap for gap in gaps if gap is not None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 2, 8])
    options = parser.parse_args()
    print("| `max_lag` | `correction` | held-out accuracy, by seed | mean | reward | lag | gap |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for max_lag, correction in itertools.product(options.lags, ["token", "none"]):
        settings = [f"staleness.max_lag={max_lag}", f"algo.correction={correction}"]
        settings += [f"run.steps={options.steps}", "eval.every_steps=1000000"]
        results = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                results.append(train(Path(folder), [*settings, f"run.seed={seed}"]))
        by_seed = ", ".join(f"{result['accuracy']:.2f}" for result in results)
        mean = {key: statistics.mean(result[key] for result in results) for key in results[0]}
        figures = f"{mean['accuracy']:.2f} | {mean['reward']:.2f} | {mean['lag']:.1f}"
        print(f"| {max_lag} | `{correction}` | {by_seed} | {figures} | {mean['gap']:.3f} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
