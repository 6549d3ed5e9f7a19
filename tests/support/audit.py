"""Check a run's promises from its files alone. Imports nothing from asyncrl."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import yaml


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def read_samples(run: Path) -> list[dict[str, Any]]:
    files = sorted((run / "samples").glob("*.parquet"))
    return [row for file in files for row in pq.read_table(file).to_pylist()]


def audit(run: Path, rows: int) -> dict[str, int]:
    """Counts of violations in a finished run on `rows` prompts. All should be 0."""
    config = yaml.safe_load((run / "config.yaml").read_text())
    steps, batch = config["run"]["steps"], config["batch"]
    marker = json.loads((run / "run.json").read_text()) if (run / "run.json").exists() else {}
    own_steps = range(
        marker.get("origin", {}).get("step", 0) + 1, steps + 1
    )  # A fork starts later.
    ledger, samples = read_jsonl(run / "ledger.jsonl"), read_samples(run)

    # Every epoch but the last must be complete, and no group's number may be missing.
    fates = Counter((entry["epoch"], entry["row"]) for entry in ledger)
    last_epoch = max(epoch for epoch, _ in fates)
    lost = sum((epoch, row) not in fates for epoch in range(last_epoch) for row in range(rows))
    numbers = {entry["group"] for entry in ledger}
    lost += len(set(range(max(numbers) + 1)) - numbers)

    seated = [e for e in ledger if e["fate"] == "trained" or e["reason"] == "non_finite_gradient"]
    expected = Counter()
    for entry in seated:
        expected[entry["step"], entry["epoch"], entry["row"]] += batch["samples_per_prompt"]
    # A straggler counts in its group's step. One that never ended is missing, and may be.
    step_of = {entry["group"]: entry["step"] for entry in seated}
    found, punctual = Counter(), Counter()
    for sample in (sample for sample in samples if not sample.get("sequence")):
        step = step_of.get(sample["group"]) if sample.get("straggler") else sample["step"]
        found[step, sample["epoch"], sample["row"]] += 1
        punctual[step, sample["epoch"], sample["row"]] += not sample.get("straggler")
    missing = expected - found
    seats = Counter(entry["step"] for entry in seated)
    lags = [sample["step"] - 1 - version for sample in samples for version in sample["versions"]]
    metrics = read_jsonl(run / "metrics.jsonl")
    allowing = [row["step"] for row in metrics if row.get("staleness/overdue") == "allow"]
    first_version: dict[int, int] = {}  # by group
    for sample in samples:
        known = first_version.get(sample["group"], sample["step"])
        first_version[sample["group"]] = min([known, *sample["versions"]])
    # Only a group that was in flight in a step with `overdue: allow` can have been excused.
    bounded = [
        sample
        for sample in samples
        if not any(first_version[sample["group"]] < step <= sample["step"] for step in allowing)
    ]
    logged = [row["step"] for row in metrics]
    if any(row.get("staleness/overdue") == "split" for row in metrics):
        missing = Counter(
            {key: n for key, n in missing.items() if 2 * punctual[key] < expected[key]}
        )
    return {
        "rows lost": lost,
        "rows with two fates in an epoch": sum(count > 1 for count in fates.values()),
        "samples that differ from the ledger": ((found - expected) + missing).total(),
        "steps without their groups": sum(seats[n] != batch["prompts"] for n in own_steps),
        "tokens over the bound": sum(map(_over_the_bound, bounded)),
        "tokens from a rolled-back version": sum(lag < 0 for lag in lags),
        "malformed responses": sum(not _is_well_formed(sample) for sample in samples),
        "metrics out of order": int(logged != list(own_steps)),
    }


def _over_the_bound(sample: dict[str, Any]) -> int:
    oldest = sample["step"] - 1 - sample["max_lag"]
    pairs = zip(sample["versions"], sample["loss_mask"], strict=False)
    return sum(version < oldest and is_trained for version, is_trained in pairs)


def _is_well_formed(sample: dict[str, Any]) -> bool:
    lengths = {len(sample[name]) for name in ("tokens", "logprobs", "versions", "loss_mask")}
    in_order = sample["versions"] == sorted(sample["versions"])
    return len(lengths) == 1 and in_order and sample["finish"] in ("stop", "length", "turns")
