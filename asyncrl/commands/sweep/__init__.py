"""`asyncrl sweep` trains a run for each combination and seed, and can stop the worse ones early."""

import math
import statistics

from asyncrl.commands.report.progress import measure_of, read_progress
from asyncrl.commands.sweep.grid import Combination
from asyncrl.commands.sweep.runners import Failures, Runner, is_finished
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight import preflight


def check(combinations: list[Combination], halves: bool) -> None:
    """Refuse the sweep before its first run, if any combination that has work left cannot run."""
    if halves and len({x.configs[0].run.steps for x in combinations}) > 1:
        raise ConfigError("--halve compares runs at the same step, so run.steps cannot be swept.")
    for combination in combinations:
        for config in [config for config in combination.configs if not is_finished(config)][:1]:
            try:
                preflight(config, purpose="check")
            except ConfigError as error:
                raise ConfigError(f"With {combination.label}: {error}") from None


def sweep(combinations: list[Combination], halves: bool, runner: Runner) -> Failures:
    """Train all that is left to train. With `halves`, each round doubles the better half's steps.

    The rounds' verdicts follow from the runs' records, so a resume comes to the same ones.
    """
    failures: Failures = {}
    rounds_left = math.ceil(math.log2(len(combinations))) if halves else 0
    while True:
        configs = [
            _shortened(config, 2**rounds_left)
            for combination in combinations
            for config, folder in zip(combination.configs, combination.folders, strict=True)
            if folder.root not in failures
        ]
        if waiting := [config for config in configs if not is_finished(config)]:
            failures |= runner(waiting)
        if not rounds_left or not configs:
            return failures
        step, rounds_left = configs[0].run.steps, rounds_left - 1
        ranked = sorted(combinations, key=lambda x: -_score_at(step, x, failures))
        kept = math.ceil(len(ranked) / 2)
        combinations = ranked[:kept]
        print(f"At step {step}, these stop: {'; '.join(x.label for x in ranked[kept:])}")


def _shortened(given: Config, divisor: int) -> Config:
    """Return settings that end sooner, at the learning rates that the whole run has until then."""
    config = given.model_copy(deep=True)
    if divisor > 1:
        config.learner.schedule_steps = given.learner.schedule_steps or given.run.steps
        config.run.steps = math.ceil(given.run.steps / divisor)
    return config


def _score_at(step: int, combination: Combination, failures: Failures) -> float:
    """Return the seeds' mean, where higher is better. With a failed run, it is the lowest."""
    if any(folder.root in failures for folder in combination.folders):
        return -math.inf
    runs = [read_progress(folder, last_step=step) for folder in combination.folders]
    evaluated = all(run.is_evaluated or not run.metrics for run in runs)
    sign = measure_of(runs[0].config).sign
    return sign * statistics.fmean(run.scores(evaluated).values[-1] for run in runs)
