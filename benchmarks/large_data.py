"""The time and memory that a run needs for its first step, on a small and a large Parquet file."""

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.live_run import LiveRun
from tests.support.tiny import WORDS, make_task

BATCH_ROWS = 50_000


def write_rows(path: Path, count: int) -> None:
    """In verl's layout, with prompts of 20 to 120 words."""
    chance = random.Random(0)
    prompts = [" ".join(chance.choices(WORDS, k=chance.randint(20, 120))) for _ in range(10_000)]

    def row(number: int) -> dict:
        return {
            "data_source": "words",
            "prompt": [{"role": "user", "content": f"{prompts[number % len(prompts)]} {number}"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(number)},
            "extra_info": {"split": "train", "index": number},
        }

    with pq.ParquetWriter(path, pa.Table.from_pylist([row(0)]).schema) as writer:
        for first in range(0, count, BATCH_ROWS):
            numbers = range(first, min(count, first + BATCH_ROWS))
            writer.write_table(pa.Table.from_pylist([row(number) for number in numbers]))


def until_first_step(folder: Path, overrides: list[str]) -> tuple[float, float]:
    """Seconds, and the sum of each process's peak resident memory in GB."""
    began = time.monotonic()
    run = LiveRun(folder, [*overrides, "run.steps=1000000"])
    try:
        run.wait_for_step(1)
        seconds, peaks_kib = time.monotonic() - began, 0
        for process in run.processes():
            with contextlib.suppress(OSError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks_kib += int(status.partition("VmHWM:")[2].split()[0])
        return seconds, peaks_kib * 1024 / 1e9
    finally:
        run.kill()
        run.leftovers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        task = [*make_task(scratch / "task"), *options.overrides]
        for rows in (100, options.rows):
            write_rows(scratch / "rows.parquet", rows)
            data = f"data.train={scratch / 'rows.parquet'}"
            seconds, memory = until_first_step(scratch / f"run-{rows}", [*task, data])
            print(f"{rows:>10,} rows: first step after {seconds:.1f} s, with {memory:.2f} GB")


if __name__ == "__main__":
    main()
