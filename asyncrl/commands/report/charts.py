"""This module charts single runs. A run has its setting's colour in all charts."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import plotly.graph_objects as go

from asyncrl.commands.report.progress import measure_of
from asyncrl.commands.report.reading import ReportedRun

COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#7b3294",
    "#8c510a",
    "#99b300",
)
DASHES = ("solid", "dash", "dot", "dashdot")
ACTIVITIES = {
    "sampling": "#56b4e9",
    "loading": "#e69f00",
    "training": "#009e73",
    "updating": "#005a41",
    "publishing": "#cc79a7",
    "saving": "#555555",
    "evaluating": "#7b3294",
}
GAP = "mismatch/gap_at_lag_"


def colour(number: int) -> str:
    """Return the colour of the run with this number."""
    return COLOURS[number % len(COLOURS)]


def evaluations(runs: list[ReportedRun]) -> go.Figure:
    """Chart the runs' measure on each evaluation set, by version."""
    up, score, _ = measure_of(runs[0].config)
    figure = empty_figure("version", up)
    for run, style in _styled(runs):
        for number, name in enumerate(dict.fromkeys(row["set"] for row in run.evals)):
            rows = [row for row in run.evals if row["set"] == name and score in row]
            versions, means = ([row[key] for row in rows] for key in ("version", score))
            label = {"name": as_label(f"{run.name}: {name.rpartition('/')[2]}")}
            dash = DASHES[number % len(DASHES)]
            figure.add_scatter(x=versions, y=means, line_dash=dash, **style | label)
    return figure


def lags(runs: list[ReportedRun]) -> go.Figure:
    """Chart which fraction of the trained tokens had each lag."""
    figure = empty_figure("lag", "share of tokens")
    for run, style in _styled(runs):
        figure.add_bar(y=(run.tokens_by_lag / max(run.tokens_by_lag.sum(), 1)).tolist(), **style)
    most = max(len(run.tokens_by_lag) for run in runs)
    return figure.update_yaxes(tickformat=".0%").update_xaxes(dtick=1 + most // 12)


def mismatch_by_lag(runs: list[ReportedRun]) -> go.Figure:
    """Chart the mean gap between the learner's and the sampler's log-probabilities, by lag."""
    figure, most = empty_figure("lag", "mean |log p - log p_sampler|"), 0
    for run, style in _styled(runs):
        by_lag = defaultdict(list)
        for row in run.metrics:
            for key in [key for key in row if key.startswith(GAP) and row[key] is not None]:
                by_lag[int(key.removeprefix(GAP))].append(row[key])
        known, most = sorted(by_lag), max([most, *by_lag])
        means = [float(np.mean(by_lag[lag])) for lag in known]
        figure.add_scatter(x=known, y=means, mode="lines+markers", **style)
    return figure.update_xaxes(dtick=1 + most // 12)


def lengths(runs: list[ReportedRun]) -> go.Figure:
    """Chart the distributions of the sampled and the trained lengths of responses."""
    figure = empty_figure("tokens", "share that is longer")
    fractions = np.linspace(0, 1, 201)
    for run, style in _styled(runs):
        if not run.trained_lengths:
            continue
        means = f"mean {np.mean(run.trained_lengths):,.0f} of {np.mean(run.sampled_lengths):,.0f}"
        style |= {"name": as_label(f"{run.name}: {means}"), "y": (1 - fractions).tolist()}
        sampled, trained = (
            np.quantile(x, fractions) for x in (run.sampled_lengths, run.trained_lengths)
        )
        figure.add_scatter(x=sampled.tolist(), line_dash="dot", showlegend=False, **style)
        figure.add_scatter(x=trained.tolist(), **style)
    figure.update_layout(legend={"orientation": "v", "x": 1, "xanchor": "right", "yanchor": "top"})
    return figure.update_yaxes(tickformat=".0%")


def prompt_outcomes(runs: list[ReportedRun]) -> go.Figure:
    """Chart how many prompts were trained, set aside for each reason, or are still in flight."""
    figure = empty_figure("", "prompts")
    for run, style in _styled(runs):
        counts = Counter({as_label(reason or "trained"): n for reason, n in run.fates.items()})
        in_flight = run.metrics[-1]["groups/admitted"] - run.fates.total() if run.metrics else 0
        counts += Counter({"in flight": in_flight})
        figure.add_bar(x=list(counts), y=list(counts.values()), text=list(counts.values()), **style)
    return figure


def timeline(runs: list[ReportedRun]) -> go.Figure:
    """Chart what each role did during the last steps, in a lane for each role."""
    figure = empty_figure("seconds", "")
    spans = defaultdict(list)
    for run in runs:
        began = min((span["end_s"] - span["seconds"] for span in run.timeline), default=0)
        at_work = {span["role"] for span in run.timeline if span["activity"] != "loading"}
        for span in [span for span in run.timeline if span["role"] in at_work]:
            lane = as_label(f"{run.name}: {span['role']}" if len(runs) > 1 else span["role"])
            start = span["end_s"] - span["seconds"] - began
            spans[span["activity"]].append((lane, start, span["seconds"]))
    for activity in [activity for activity in ACTIVITIES if spans[activity]]:
        lanes, starts, seconds = zip(*spans[activity], strict=True)
        style = {"name": activity, "marker": {"color": ACTIVITIES[activity], "line_width": 0}}
        figure.add_bar(y=lanes, base=starts, x=seconds, orientation="h", **style)
    lane_count = len({lane for entries in spans.values() for lane, _, _ in entries})
    figure.update_layout(barmode="overlay", height=110 + 28 * lane_count)
    return figure.update_yaxes(categoryorder="category descending")


def empty_figure(across: str, up: str) -> go.Figure:
    return go.Figure().update_layout(
        template="plotly_white",
        height=280,
        margin={"l": 10, "r": 10, "t": 10, "b": 10},
        showlegend=True,
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom", "font_size": 11},
        xaxis_title=across,
        yaxis_title=up,
    )


def _styled(runs: list[ReportedRun]) -> Iterator[tuple[ReportedRun, dict[str, Any]]]:
    for number, run in enumerate(runs):
        yield run, {"name": as_label(run.name), "marker_color": colour(number)}


def as_label(label: str) -> str:
    """Escape a label, since plotly reads tags and links in it."""
    return html.escape(label, quote=False)
