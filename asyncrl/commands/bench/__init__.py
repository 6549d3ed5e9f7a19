"""`asyncrl bench`: two short runs on the same response lengths, synchronous and as configured."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.commands.bench.matmul import device_rate
from asyncrl.commands.bench.measure import measure
from asyncrl.commands.plan.fit import fit_costs
from asyncrl.commands.plan.workload import shapes_of_run
from asyncrl.config import Config
from asyncrl.config.schedule import round_up
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.launch.preflight.resolve import new_name
from asyncrl.queue.workload import GroupShape, Trial
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import BenchFolder, RunFolder
from asyncrl.run import open_display, run_roles


class BenchOptions(Struct, frozen=True):
    steps: int  # that are measured
    warmup: int
    peak_flops: float | None  # of one device. None: measure it
    replayed: list[GroupShape]  # empty: what the synchronous run samples


def for_benchmark(given: Config) -> Config:
    """A copy in which time goes to sampling and training alone, with a folder that is free."""
    if given.env.has_episodes:
        raise ConfigError(
            "bench replays single responses, not episodes: unset env.fn and env.tools."
        )
    config = given.model_copy(deep=True)
    config.eval.every_steps, config.eval.target, config.data.eval = 0, None, None
    config.checkpoint.every_steps = config.checkpoint.every_minutes = 0
    config.filter.keep, config.filter.score = "all", None
    config.log.wandb_project, config.log.tensorboard = None, False
    config.faults.max_restarts = 0  # a restart would spoil the figures
    root = Path(config.run.dir or f"runs/{new_name()}").expanduser().absolute()
    if BenchFolder(root).is_taken():
        root = root / "benchmarks" / new_name()
    config.run.dir = str(root)
    return config


def window_of(config: Config, steps: int, warmup: int | None) -> tuple[int, int]:
    """Whole periods of publishing. By default, warm-up lasts while the first groups may."""
    every = config.staleness.publish_every
    return round_up(steps, every), round_up(warmup or config.staleness.max_lag + 2, every)


def bench(config: Config, request: BenchOptions) -> dict[str, Any]:
    """`config` is from `for_benchmark`. Progress goes to standard error."""
    folder = BenchFolder(Path(str(config.run.dir)))
    synchronous = config.model_copy(deep=True)
    staleness = synchronous.staleness
    staleness.publish_every, staleness.max_lag, staleness.overdue = 1, 0, "wait"
    with redirect_stdout(sys.stderr):
        first = check_trial(synchronous, folder.synchronous, request)
        peak = request.peak_flops or device_rate(first.config)
        run_trial(first)
        replayed = request.replayed or shapes_of_run(first.folder, last_steps=None)
        request = msgspec.structs.replace(request, replayed=replayed)
        second = check_trial(config, folder.configured, request)
        run_trial(second)

    before, after = (measure(x, request.warmup, request.steps, peak) for x in (first, second))
    result = {
        "folder": str(folder.root),
        "device": first.config.run.device,
        "steps": request.steps,
        "warmup": request.warmup,
        "peak_flops": peak,
        "synchronous": before,
        "configured": after,
        "speedup": after["tokens_per_s"] / before["tokens_per_s"],
        "costs": msgspec.to_builtins(fit_costs(*folder.runs)),
    }
    write_atomically(folder.result, json.dumps(result, indent=2).encode())
    return result


def check_trial(given: Config, folder: RunFolder, request: BenchOptions) -> CheckedRun:
    config, steps = given.model_copy(deep=True), request.warmup + request.steps
    config.run.dir = str(folder.root)
    # So that the learner does not have the last steps to itself, with nothing left to sample.
    config.run.steps = max(config.run.steps, steps + config.staleness.max_lag + 2)
    return replace(preflight(config), trial=Trial(steps, request.replayed))


def run_trial(checked: CheckedRun) -> None:
    with open_display(checked) as display:
        if not run_roles(checked, display):
            raise RunError("Stopped before the benchmark was complete.")
