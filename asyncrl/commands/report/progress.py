"""This module reads how a run's figures went over its steps, which is quick even for many runs."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asyncrl.config import Config
from asyncrl.config.load import load_for
from asyncrl.config.relocate import mode_of_run
from asyncrl.errors import ConfigError
from asyncrl.launch.placement import devices_of
from asyncrl.records.files import read_rows
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.scores import scores_of_versions

# Smoothing spans at least 5 steps, or this fraction of the run.
FEWEST_SMOOTHED, SMOOTHED_SHARE = 5, 0.02

JsonRows = list[dict[str, Any]]


class Measure(NamedTuple):
    """A measure is the figure by which a run is scored."""

    name: str
    key: str  # in the rows of steps and of evaluations
    sign: int  # 1 if a higher value is better, and -1 if a lower one is


REWARD = Measure("reward", "reward/mean", 1)
LOSS = Measure("loss", "loss", -1)
TEACHER_KL = Measure("KL to the teacher", "kl/teacher", -1)


def measure_of(config: Config) -> Measure:
    if config.is_supervised:
        return LOSS
    has_no_reward = all(task.reward.fn == "none" for task in config.tasks())
    return TEACHER_KL if config.distils and has_no_reward else REWARD


class Series(NamedTuple):
    """A series holds a figure's values, with the step after which each was measured."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class RunProgress:
    """This record holds a run's settings, and the rows of its steps and evaluations."""

    folder: RunFolder
    config: Config
    metrics: JsonRows
    evals: JsonRows

    @property
    def is_evaluated(self) -> bool:
        """Return whether any version after the first has an evaluation score."""
        return bool(self.scores(evaluated=True).steps.any())

    def scores(self, evaluated: bool) -> Series:
        """Return the measure's mean over the evaluation sets, or else smooth it in training."""
        measure = measure_of(self.config)
        if not evaluated:
            return self.smoothed(measure.key)
        rows = self.evals
        if measure is TEACHER_KL:  # It is scored as a loss is, on the sets that have it.
            rows = [row | {"loss": row[measure.key]} for row in rows if measure.key in row]
        scores = scores_of_versions(rows)
        steps = sorted(version for version, score in scores.items() if score is not None)
        values = np.array([scores[step] for step in steps], float)
        return Series(np.array(steps, int), measure.sign * values)

    def smoothed(self, key: str) -> Series:
        """Return a metric's mean over the last few steps, at each step that has the metric."""
        rows = [row for row in self.metrics if row.get(key) is not None]
        sums = np.cumsum([0.0, *(row[key] for row in rows)])
        ends = np.arange(1, len(sums))
        starts = (ends - max(FEWEST_SMOOTHED, int(SMOOTHED_SHARE * len(rows)))).clip(min=0)
        means = (sums[ends] - sums[starts]) / (ends - starts)
        return Series(np.array([row["step"] for row in rows], int), means)

    def throughput(self) -> Series:
        """Return the response tokens that were trained in a second, smoothed."""
        batch, lengths = self.config.batch, self.smoothed("tokens/response")
        tokens = lengths.values * batch.prompts * batch.samples_per_prompt
        return Series(lengths.steps, tokens / self.smoothed("step_s").values)

    def seconds_at(self, steps: np.ndarray) -> np.ndarray:
        """Return the training time up to these steps. Starts and waits in Slurm do not count."""
        return self._sum_at(steps, [row["step_s"] for row in self.metrics])

    def device_hours_at(self, steps: np.ndarray) -> np.ndarray:
        devices = devices_of(self.config)  # older runs did not log theirs
        return self._sum_at(
            steps, [row["step_s"] * row.get("devices", devices) / 3600 for row in self.metrics]
        )

    def _sum_at(self, steps: np.ndarray, amounts: list[float]) -> np.ndarray:
        known = [self.folder.first_version(), *(row["step"] for row in self.metrics)]
        return np.interp(steps, known, np.cumsum([0.0, *amounts]))


@contextlib.contextmanager
def reading(folder: RunFolder) -> Iterator[None]:
    """Turn a failure to read a run's records into an error that names the run."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the records of {folder.root}: {error}") from None


def read_progress(folder: RunFolder, last_step: float = math.inf) -> RunProgress:
    with reading(folder):
        metrics = [row for row in read_rows(folder.metrics) if row["step"] <= last_step]
        evals = [row for row in read_rows(folder.evals) if row["version"] <= last_step]
    return RunProgress(folder, load_for(mode_of_run(folder.config), folder.config), metrics, evals)
