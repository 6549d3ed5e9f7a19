"""This module charts figures over a run's course: a line for each setting, in a band of seeds."""

from collections.abc import Callable
from functools import partial

import numpy as np
import plotly.graph_objects as go

from asyncrl.commands.report.charts import as_label, colour, empty_figure
from asyncrl.commands.report.progress import RunProgress, Series
from asyncrl.commands.report.ranking import Ranking, time_unit

MOST_POINTS = 400
METRICS = {
    "staleness/lead": ("Lead", "How many steps sampling may run ahead.", "steps"),
    "ratio/ess_tokens": ("Effective sample size", "Of the tokens' importance weights.", "share"),
    "entropy": ("Entropy", "Of the policy, at the trained tokens.", "nats"),
    "tokens/response": ("Length", "The mean of the trained responses.", "tokens"),
    "kl/teacher": ("KL to the teacher", "Of the policy, at the sampled tokens.", "nats"),
    "critic/explained_variance": ("Critic", "The returns' variance that it explains.", "share"),
    "preference/accuracy": ("Pairs", "Those that the policy already ranks rightly.", "share"),
    "grad_norm": ("Gradient norm", "Before clipping.", "norm"),
}

Axis = tuple[str, Callable[[RunProgress, np.ndarray], np.ndarray]]  # its title, and places of steps
Chart = tuple[str, str, go.Figure]  # with a title and a caption


def all_of(ranking: Ranking) -> list[Chart]:
    """Chart the scores against time, cost and steps, and the other figures against time."""
    runs = [run for standing in ranking.standings for run in standing.setting.runs]
    unit, length = time_unit(max(sum(row["step_s"] for row in run.metrics) for run in runs))
    time: Axis = (f"training time, {unit}", lambda run, steps: run.seconds_at(steps) / length)
    axes: dict[str, Axis] = {
        "time": time,
        f"{ranking.device}-hours": (f"{ranking.device}-hours", RunProgress.device_hours_at),
        "step": ("step", lambda run, steps: steps),
    }
    charts, measure = [], ranking.measure.name
    for evaluated, title, caption in (
        (True, "Evaluation", "The mean over the evaluation sets."),
        (False, measure[0].upper() + measure[1:], "In training, averaged over the last few steps."),
    ):
        for name, axis in axes.items():
            figure = _banded(
                ranking, axis, measure, partial(RunProgress.scores, evaluated=evaluated)
            )
            if evaluated == ranking.is_evaluated:
                figure.add_hline(ranking.target, line={"dash": "dot", "width": 1, "color": "#666"})
            charts.append((f"{title} by {name}", caption, figure))
    figure = _banded(ranking, time, "tokens/s", RunProgress.throughput).update_yaxes(
        rangemode="tozero"
    )
    charts.append(("Throughput", "Response tokens that were trained.", figure))
    for key, (title, caption, up) in METRICS.items():
        if key == ranking.measure.key:  # It has its charts above.
            continue
        figure = _banded(ranking, time, up, partial(RunProgress.smoothed, key=key))
        if up != "share":  # a share's axis need not reach 0, as its last hundredths matter
            figure.update_yaxes(rangemode="tozero")
        charts.append((title, caption, figure))
    return charts


def _banded(
    ranking: Ranking, axis: Axis, up: str, series_of: Callable[[RunProgress], Series]
) -> go.Figure:
    """Chart each setting's mean in a band of its range. The table above is the legend."""
    across, place = axis
    figure = empty_figure(across, up).update_layout(showlegend=False, height=230)
    for number, standing in enumerate(ranking.standings):
        found = [(run, series_of(run)) for run in standing.setting.runs]
        seeds = [(place(run, series.steps), series.values) for run, series in found]
        if not (seeds := [(xs, ys) for xs, ys in seeds if len(xs)]):
            continue
        grid = np.unique(np.concatenate([xs for xs, _ in seeds]))
        grid = grid[np.unique(np.linspace(0, len(grid) - 1, MOST_POINTS).astype(int))]
        # A seed that has ended keeps its last value.
        values = np.array([np.interp(grid, xs, ys) for xs, ys in seeds])
        if len(seeds) > 1:
            outline = {"x": [*grid, *grid[::-1]], "y": [*values.max(0), *values.min(0)[::-1]]}
            band = {"fill": "toself", "fillcolor": colour(number), "opacity": 0.15}
            figure.add_scatter(**outline, **band, mode="none", hoverinfo="skip")
        figure.add_scatter(
            x=grid.tolist(),
            y=values.mean(0).tolist(),
            name=as_label(standing.setting.name),
            marker_color=colour(number),
            line_width=1.8,
            mode="lines" if len(seeds) > 1 else None,  # a mean has no measured points to mark
        )
    return figure.update_layout(hoverlabel_namelength=-1)
