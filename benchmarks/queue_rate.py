"""The real queue, held to one core, under a flood of chunks from the other cores.

It does all of its work: it checks signatures, admits and scores groups, hands them to an emulated
learner that takes no time, and records every step.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from asyncrl.commands.bench import BenchOptions
from asyncrl.commands.plan.costs import Costs
from asyncrl.commands.plan.workload import GroupShape
from asyncrl.records.files import read_rows
from asyncrl.records.folder import RunFolder
from tests.support.emulated import Emulation
from tests.support.emulated.flood import CHUNK_TOKENS, CONNECTIONS
from tests.support.emulated.run import run_emulated

PROMPTS, SAMPLES, PROMPT_TOKENS = 128, 8, 161
MOST_CHUNKS = 31  # in a response, so 1,024 tokens on average
# All trajectories start at once. Until they were replaced this often, memory and the mix of lengths
# still change, so that two sizes cannot be compared.
TURNOVERS = 3


class Reading(NamedTuple):
    step: int
    cpu_s: float
    memory: int
    at: float


def watch(
    folder: RunFolder, readings: list[Reading], done: threading.Event, pins: bool = True
) -> None:
    """With `pins`, it also keeps the queue's threads on a core of its own."""
    first, *others = sorted(os.sched_getaffinity(0))
    while not done.wait(0.25):
        status = folder.read_status() or {"roles": []}
        with contextlib.suppress(psutil.Error, OSError):
            pids = {role["name"]: role["pid"] for role in status["roles"] if role["pid"]}
            is_early = not readings or readings[-1].step < 2
            for name, pid in pids.items() if pins and is_early else []:
                for thread in psutil.Process(pid).threads():
                    os.sched_setaffinity(thread.id, [first] if name == "queue" else others)
            if "queue" in pids:
                queue = psutil.Process(pids["queue"])
                cpu_s, memory = sum(queue.cpu_times()[:2]), queue.memory_info().rss
                readings.append(Reading(status["step"], cpu_s, memory, time.monotonic()))


def flood(live: int, together: int, steps: int) -> None:
    chance = random.Random(0)
    shapes = []
    for _ in range(5000):  # a group's lengths are alike, so that few wait for their siblings
        shapes.append(
            GroupShape(PROMPT_TOKENS, [CHUNK_TOKENS * chance.randint(1, MOST_CHUNKS)] * SAMPLES)
        )
    warmup = TURNOVERS * live // (PROMPTS * SAMPLES)
    settings = [
        f"batch={{prompts: {PROMPTS}, samples_per_prompt: {SAMPLES}}}",
        f"rollout.max_running={-(-live // CONNECTIONS // SAMPLES) * SAMPLES}",
        f"rollout.max_new_tokens={MOST_CHUNKS * CHUNK_TOKENS}",
        "staleness={max_lag: 1000, lead: 1000, publish_every: 4}",  # so that all replicas fill up
        "learner.micro_batch_tokens=32768",
    ]
    readings, done = list[Reading](), threading.Event()
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")
        threading.Thread(target=watch, args=(folder, readings, done)).start()
        try:
            request = BenchOptions(steps, warmup, None, shapes)
            free = Emulation(Costs(1, 0, 0, 0), chunks_together=together)
            run_emulated(Path(scratch), settings, request, free, "tests.support.emulated.flood")
        finally:
            done.set()
        rows = read_rows(folder.metrics)[: warmup + steps]

    sampled = [row["tokens/sampled_per_s"] * row["step_s"] for row in rows]
    trained = [row["tokens/response"] * PROMPTS * SAMPLES for row in rows]
    rate = sum(sampled[warmup:]) / sum(row["step_s"] for row in rows[warmup:])
    steady = [reading for reading in readings if warmup <= reading.step <= len(rows)]
    chunks = sum(sampled[steady[0].step : steady[-1].step]) / CHUNK_TOKENS
    held = statistics.mean(sum(sampled[: x.step]) - sum(trained[: x.step]) for x in steady)
    grown = statistics.mean(reading.memory for reading in steady) - readings[0].memory
    running = statistics.mean(row["groups/running"] for row in rows[warmup:]) * SAMPLES
    chunk_us = (steady[-1].cpu_s - steady[0].cpu_s) / chunks * 1e6
    print(f"| {together} | {running:,.0f} | {rate:,.0f} | {chunk_us:.1f} | {grown / held:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--together", type=int, nargs="+", choices=[1, 2, 4, 8], default=[8, 1])
    parser.add_argument("--steps", type=int, default=60, help="of a million tokens, measured")
    options = parser.parse_args()
    print("| Chunks a message | Live trajectories | Tokens/s | CPU us a chunk | Bytes a token |")
    for together in options.together:
        for live in options.live:
            flood(live, together, options.steps)


if __name__ == "__main__":
    main()
