"""Synchronous against asynchronous on an emulated fleet, beside what the planner predicts.

The driver, the queue, the rollouters and the wire are real. Engines and learner wait for as long
as the costs say. Each run has the GPU split that the planner finds best for it.
"""

import argparse
import tempfile
from pathlib import Path

from asyncrl import load_config
from asyncrl.commands.bench import BenchOptions
from asyncrl.commands.bench.measure import measure
from asyncrl.commands.plan.costs import Costs
from asyncrl.commands.plan.outcome import Choice
from asyncrl.commands.plan.search import gpu_splits
from asyncrl.commands.plan.simulate import Simulation, simulate
from asyncrl.commands.plan.workload import draw_workload
from benchmarks.planner import CAPPED, HEAVY_TAIL
from tests.support.emulated import Emulation
from tests.support.emulated.run import run_emulated

COSTS = Costs(
    decode_step_s=7e-3,
    decode_token_s=35e-6,
    context_token_s=19e-9,
    train_token_s=1 / 9500,
    prefill_token_s=1 / 28500,
    update_s=0.1,
    publish_s=0.2,
    fetch_s=0.5,
    load_s=0.2,
)
# Lengths, prompt tokens, steps to measure, and how much faster than life two cores play 32 GPUs.
WORKLOADS = {"heavy-tail": (HEAVY_TAIL, 161, 24, 5.0), "capped": (CAPPED, 485, 8, 10.0)}
RUNS = {"sync": (0, "wait"), "wait": (4, "wait"), "split": (4, "split")}
WARMUP = 6  # steps


def compare(name: str, runs: list[str], gpus: int, steps: int | None, speed: float | None) -> None:
    lengths, prompt_tokens, usual_steps, usual_speed = WORKLOADS[name]
    steps, speed = steps or usual_steps, speed or usual_speed * 32 / gpus
    common = [f"batch.prompts={2 * gpus}", "rollout={max_new_tokens: 16000, max_running: 256}"]
    config = load_config(None, common)
    workload = draw_workload(config, lengths, prompt_tokens)
    shared = simulate(config, COSTS, workload, Choice(gpus, gpus, 0, "wait", colocated=True))
    print(f"| {name} | 0, GPUs shared | {gpus} | | | {shared.tokens_per_s:,.0f} |")
    first_rate = None
    for max_lag, rule in map(RUNS.get, runs):
        choices = [Choice(*split, max_lag, rule) for split in gpu_splits(config, gpus)]
        outcomes = [simulate(config, COSTS, workload, choice) for choice in choices]
        planned = max(outcomes, key=lambda outcome: outcome.tokens_per_s)
        choice, warmup = planned.choice, WARMUP if max_lag else 1
        simulation = Simulation(config, COSTS, workload, choice)
        simulation.run(WARMUP)
        same_steps = simulation.run(steps)

        # A synchronous run is warm at once. It skips the groups of the others' warm-up.
        shapes = workload[(WARMUP - warmup) * config.batch.prompts :]
        settings = [f"staleness={{max_lag: {max_lag}, overdue: {rule}}}"]
        settings.append(f"rollout.replicas={choice.replicas}")
        emulation = Emulation(COSTS, choice.data_parallel, speed)
        with tempfile.TemporaryDirectory() as scratch:
            request = BenchOptions(steps, warmup, None, shapes)
            checked = run_emulated(Path(scratch), common + settings, request, emulation)
            found = measure(checked, warmup, steps, None)
        rate = found["tokens_per_s"] / speed
        first_rate = first_rate or rate
        print(
            f"| {name} | {max_lag}, `{rule}` | {choice.replicas}:{choice.data_parallel} "
            f"| {rate:,.0f} | {rate / first_rate:.2f}x "
            f"| {planned.tokens_per_s:,.0f} ({rate / planned.tokens_per_s - 1:+.0%}) "
            f"| {same_steps.tokens_per_s:,.0f} ({rate / same_steps.tokens_per_s - 1:+.0%}) "
            f"| {found['tokens']:,} | {found['greatest_lag']} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--gpus", type=int, default=32)
    parser.add_argument("--steps", type=int, help="that are measured")
    parser.add_argument("--speed", type=float, help="emulated seconds in a real one")
    options = parser.parse_args()
    print(
        "| Lengths | `max_lag` | Sample:train | Emulated tokens/s | Speed-up | Planned "
        "| Planned, same steps | Tokens | Greatest lag |"
    )
    compare(options.workload, options.runs, options.gpus, options.steps, options.speed)


if __name__ == "__main__":
    main()
