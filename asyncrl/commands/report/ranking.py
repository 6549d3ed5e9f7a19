"""This module says which setting reached a score soonest, for the report and for a sweep."""

import math
import statistics
from dataclasses import dataclass

from rich.table import Column

from asyncrl.commands.report.progress import (
    LOSS,
    REWARD,
    Measure,
    RunProgress,
    Series,
    measure_of,
    read_progress,
)
from asyncrl.commands.report.settings import Setting, settings_of
from asyncrl.commands.text_table import table_lines
from asyncrl.errors import ConfigError
from asyncrl.records.folder import RunFolder

USUAL_SHARE_OF_GAIN = 0.9


@dataclass(frozen=True)
class Standing:
    """A standing holds one setting's results. Each list has an entry for each seed with a score."""

    setting: Setting
    last_scores: list[float]
    seconds_to_target: list[float]  # infinite if the run never reached it
    device_hours_to_target: list[float]


@dataclass(frozen=True)
class Ranking:
    """A ranking holds the standings, the best first."""

    standings: list[Standing]
    target: float
    is_evaluated: bool  # if false, the scores are from training
    device: str  # "GPU" or "device"
    measure: Measure

    @property
    def answer(self) -> str:
        """Say in one sentence which setting reached the target soonest."""
        best, kind = (
            self.standings[0],
            f"{'an' if self._kind == 'evaluation' else 'a'} {self._kind}",
        )
        score, seconds = f"{kind} of {self.target:.3g}", _median(best.seconds_to_target)
        if not best.last_scores:
            return "No run has trained a step."
        if math.isinf(seconds):
            return f"No setting reached {score}{' with most seeds' * best.setting.has_seeds}."
        soonest = " soonest," if len(self.standings) > 1 else ""
        hours = f"{_median(best.device_hours_to_target):.3g} {self.device}-hours"
        median = " (the median of its seeds)" * best.setting.has_seeds
        return (
            f"{best.setting.name} reached {score}{soonest} in {_time(seconds)} and {hours}{median}."
        )

    @property
    def _kind(self) -> str:
        if not self.is_evaluated:
            return self.measure.name
        return "evaluation" if self.measure is REWARD else f"held-out {self.measure.name}"

    def headings(self) -> list[str]:
        score, lag = f"last {self._kind}", ["mean lag"] * (self.measure is not LOSS)
        to_target = [f"time to {self.target:.3g}", f"{self.device}-hours", "seeds there"]
        return ["steps", score, "range of seeds", *to_target, "tokens/s", *lag]

    def rows(self) -> list[list[str]]:
        """Return each standing's cells under those headings."""
        return [_cells(standing)[: len(self.headings())] for standing in self.standings]


def rank(folders: list[RunFolder], target: float | None) -> Ranking:
    runs = [read_progress(folder) for folder in folders]
    measure, *others = sorted({measure_of(run.config) for run in runs})
    if others:
        raise ConfigError(
            f"A {measure.name} cannot be ranked with a {others[0].name}. Report these runs apart."
        )
    sign = measure.sign
    evaluated = any(run.is_evaluated for run in runs) and all(
        x.config.data.eval_sets(x.config.eval) for x in runs
    )
    settings = settings_of(runs)
    scored = [
        [(run, scores) for run in setting.runs if (scores := run.scores(evaluated)).steps.any()]
        for setting in settings
    ]
    if target is None and evaluated:
        target = runs[0].config.eval.target
    if target is None:
        target = _usual_target([[scores for _, scores in seeds] for seeds in scored if seeds], sign)
    standings = [_standing(*pair, target, sign) for pair in zip(settings, scored, strict=True)]
    standings.sort(
        key=lambda x: (
            _median(x.seconds_to_target),
            _mean([-sign * y for y in x.last_scores], math.inf),
        )
    )
    on_gpus = all(run.config.run.device == "cuda" for run in runs)
    return Ranking(standings, target, evaluated, "GPU" if on_gpus else "device", measure)


def as_text_table(ranking: Ranking) -> list[str]:
    columns = [Column("setting"), *(Column(x, justify="right") for x in ranking.headings())]
    names = [standing.setting.name for standing in ranking.standings]
    rows = [[name, *cells] for name, cells in zip(names, ranking.rows(), strict=True)]
    return [*table_lines(columns, rows), "", ranking.answer]


def _usual_target(by_setting: list[list[Series]], sign: int) -> float:
    first = _mean([scores.values[0] for seeds in by_setting for scores in seeds], 0.0)
    lasts = [_mean([scores.values[-1] for scores in seeds], 0.0) for seeds in by_setting]
    best = max(lasts, key=lambda score: sign * score, default=0.0)
    return float(f"{first + USUAL_SHARE_OF_GAIN * (best - first):.3g}")


def _standing(
    setting: Setting, seeds: list[tuple[RunProgress, Series]], target: float, sign: int
) -> Standing:
    seconds, hours = [], []
    for run, scores in seeds:
        steps = scores.steps[sign * scores.values >= sign * target]
        seconds.append(run.seconds_at(steps).min(initial=math.inf))
        hours.append(run.device_hours_at(steps).min(initial=math.inf))
    return Standing(setting, [scores.values[-1] for _, scores in seeds], seconds, hours)


def _cells(standing: Standing) -> list[str]:
    runs, scores = standing.setting.runs, standing.last_scores
    ends = [run.metrics[-1]["step"] if run.metrics else 0 for run in runs]
    steps = [(run.config.batch, row) for run in runs for row in run.metrics]
    tokens = sum(x.prompts * x.samples_per_prompt * row["tokens/response"] for x, row in steps)
    lags = [row["lag/mean"] for _, row in steps if row.get("lag/mean") is not None]
    seconds, hours = _median(standing.seconds_to_target), _median(standing.device_hours_to_target)
    return [
        " to ".join(f"{step:,}" for step in sorted({min(ends), max(ends)})),
        f"{statistics.fmean(scores):.3f}" if scores else "-",
        f"{min(scores):.3f} to {max(scores):.3f}" if len(scores) > 1 else "-",
        "-" if math.isinf(seconds) else _time(seconds),
        "-" if math.isinf(hours) else f"{hours:.3g}",
        f"{sum(map(math.isfinite, standing.seconds_to_target))} of {len(runs)}",
        f"{tokens / sum(row['step_s'] for _, row in steps):,.0f}" if steps else "-",
        f"{statistics.fmean(lags):.1f}" if lags else "-",
    ]


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the unit in which to show times up to this one, and its length in seconds."""
    return ("s", 1) if seconds < 300 else ("min", 60) if seconds < 3 * 3600 else ("h", 3600)


def _time(seconds: float) -> str:
    name, length = time_unit(seconds)
    return f"{seconds / length:,.1f} {name}"


def _median(values: list[float]) -> float:
    return statistics.median(values or [math.inf])


def _mean(values: list[float], if_none: float) -> float:
    return statistics.fmean(values or [if_none])
