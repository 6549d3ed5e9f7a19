"""`asyncrl bench`: two short runs on the same response lengths, synchronous and as configured."""

import json
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.commands.bench import fixed_workload
from asyncrl.commands.bench.matmul import device_rate
from asyncrl.commands.bench.measure import measure, not_in_flops
from asyncrl.commands.plan.fit import fit_costs
from asyncrl.commands.plan.workload import GroupShape, shapes_of_run
from asyncrl.config import Config
from asyncrl.config.schedule import round_up
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.driver import PROGRAMS, Program
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.launch.preflight.resolve import new_name
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import BenchFolder, RunFolder
from asyncrl.run import open_display, run_roles


class BenchOptions(Struct, frozen=True):
    """The command line's options, which a Slurm job reads from a file."""

    steps: int  # the number of steps that are measured
    warmup: int
    peak_flops: float | None  # one device's peak rate; if None, it is measured
    # The groups to sample, or if it is empty, those of the synchronous run. A queued Slurm job's
    # request may have been written by an earlier release, so the stored name stays.
    shapes: list[GroupShape] = msgspec.field(name="replayed")


def for_benchmark(given: Config) -> Config:
    """Return settings with a free folder, in which time goes to sampling and training alone."""
    config = given.model_copy(deep=True)
    config.eval.every_steps, config.eval.target, config.data.eval = 0, None, None
    if any(task.env.has_episodes for task in config.tasks()):
        raise ConfigError(
            "bench measures single responses, not episodes: unset env.fn, env.agent and the tools, "
            "in the run's env section and in each source's."
        )
    config.checkpoint.every_steps = config.checkpoint.every_minutes = 0
    config.filter.keep, config.filter.score = "all", None
    config.log.wandb_project, config.log.tensorboard = None, False
    config.critic.warmup_steps = 0  # The policy would make no pass in those steps.
    config.faults.max_restarts = 0  # a restart would spoil the figures
    root = Path(config.run.dir or f"runs/{new_name()}").expanduser().absolute()
    if BenchFolder(root).is_taken():
        root = root / "benchmarks" / new_name()
    config.run.dir = str(root)
    return config


def window_of(config: Config, steps: int, warmup: int | None) -> tuple[int, int]:
    """Round the measured steps and the warm-up up to whole periods of publishing.

    By default, the warm-up lasts for as long as the first groups may wait to be trained.
    """
    every = config.staleness.publish_every
    return round_up(steps, every), round_up(warmup or config.staleness.max_lag + 2, every)


def bench(config: Config, options: BenchOptions) -> dict[str, Any]:
    """Measure both runs of a config from `for_benchmark`. Progress goes to standard error."""
    folder = BenchFolder(Path(str(config.run.dir)))
    synchronous = config.model_copy(deep=True)
    staleness = synchronous.staleness
    staleness.publish_every, staleness.max_lag, staleness.overdue = 1, 0, "wait"
    staleness.lead = "auto"
    with redirect_stdout(sys.stderr):
        first = check_trial(synchronous, folder.synchronous, options)
        peak = options.peak_flops or device_rate(first.config)
        run_trial(first, options)
        in_pairs = config.algo.loss_needs.pairs
        shapes = options.shapes or shapes_of_run(first.folder, last_steps=None, in_pairs=in_pairs)
        options = msgspec.structs.replace(options, shapes=shapes)
        second = check_trial(config, folder.configured, options)
        run_trial(second, options)

    before, after = (measure(x, options.warmup, options.steps, peak) for x in (first, second))
    result = {
        "folder": str(folder.root),
        "device": first.config.run.device,
        "steps": options.steps,
        "warmup": options.warmup,
        "peak_flops": peak,
        "synchronous": before,
        "configured": after,
        "speedup": after["tokens_per_s"] / before["tokens_per_s"],
        "not_counted": not_in_flops(config),
        "costs": msgspec.to_builtins(fit_costs(*folder.runs)),
    }
    write_atomically(folder.result, json.dumps(result, indent=2).encode())
    return result


def check_trial(given: Config, folder: RunFolder, options: BenchOptions) -> CheckedRun:
    """Run the checks for one of the benchmark's two runs."""
    config, steps = given.model_copy(deep=True), options.warmup + options.steps
    config.run.dir = str(folder.root)
    # Extra steps keep the replicas sampling while the last measured steps are trained.
    config.run.steps = max(config.run.steps, steps + config.staleness.max_lag + 2)
    return preflight(config)


def run_trial(
    checked: CheckedRun, options: BenchOptions, programs: Mapping[str, Program] = PROGRAMS
) -> None:
    """Run the roles, with the benchmark's own queue in the place of the usual one."""
    trial = fixed_workload.Trial(options.warmup + options.steps, options.shapes)
    queue = Program(fixed_workload.__name__, trial)
    with open_display(checked, trial.steps) as display:
        if not run_roles(checked, display, {**programs, "queue": queue}):
            raise RunError("Stopped before the benchmark was complete.")
