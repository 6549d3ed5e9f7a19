"""`asyncrl report` makes one page about some runs, with everything that it needs inside."""

from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from asyncrl.commands.report import by_name, charts, curves
from asyncrl.commands.report.examples import examples_of
from asyncrl.commands.report.ranking import Ranking
from asyncrl.commands.report.reading import ReportedRun, read_run
from asyncrl.commands.report.verdict import verdict

OPTIONS = {"displayModeBar": False, "responsive": True}


def render(ranking: Ranking) -> str:
    """Return the HTML of the report on the ranked runs."""
    settings = [standing.setting for standing in ranking.standings]
    runs = [read_run(setting.runs[0], setting.name) for setting in settings]
    about_sampling = [
        ("Lag", "Of tokens in the loss, over up to 50 evenly spread steps.", charts.lags(runs)),
        (
            "Mismatch by lag",
            "At lag 0 it is rounding; the rest is staleness.",
            charts.mismatch_by_lag(runs),
        ),
        (
            "Sampled and trained lengths",
            "Dotted: sampled, with what was dropped or masked.",
            charts.lengths(runs),
        ),
    ]
    of_first_seeds = [
        *by_name.all_of(settings),
        *([] if runs[0].config.is_supervised else about_sampling),
        ("Where the prompts went", "Every one that was admitted.", charts.prompt_outcomes(runs)),
        ("Timeline", "The last steps. Gaps are waiting.", charts.timeline(runs)),
    ]
    if any(len({row["set"] for row in run.evals}) > 1 for run in runs):
        of_first_seeds.insert(0, ("Evaluation sets", "Each set alone.", charts.evaluations(runs)))
    trained = any(run.metrics for run in runs)
    drawn = [
        (title, caption, figure.to_html(OPTIONS, include_plotlyjs=False, full_html=False))
        for title, caption, figure in curves.all_of(ranking) + of_first_seeds * trained
        if figure.data
    ]
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(page)
    summaries = [
        _summary(run, charts.colour(number)) | {"cells": cells, "setting": setting}
        for number, (run, setting, cells) in enumerate(
            zip(runs, settings, ranking.rows(), strict=True)
        )
    ]
    return template.render(runs=summaries, ranking=ranking, figures=drawn, plotly=get_plotlyjs())


def _summary(run: ReportedRun, colour: str) -> dict[str, object]:
    staleness = run.config.staleness
    settings = ", ".join(f"{name}={value}" for name, value in staleness if value is not None)
    settings = "supervised" if run.config.is_supervised else settings
    state = " and running" if run.folder.is_live() else ""
    return {
        "name": run.name,
        "colour": colour,
        "about": f"{run.last_step:,} of {run.config.run.steps:,} steps{state}; {settings}",
        "verdict": verdict(run.config, run.metrics),
        "examples": examples_of(run),
    }
