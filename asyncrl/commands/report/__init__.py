"""`asyncrl report` makes one page about some runs, with everything that it needs inside."""

from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from asyncrl.commands.report import charts
from asyncrl.commands.report.examples import examples_of
from asyncrl.commands.report.reading import ReportedRun, names_of, read_run
from asyncrl.commands.report.verdict import verdict
from asyncrl.records.folder import RunFolder

OPTIONS = {"displayModeBar": False, "responsive": True}


def render(folders: list[RunFolder]) -> str:
    """Return the HTML of the report on these runs."""
    runs = [read_run(*pair) for pair in zip(folders, names_of(folders), strict=True)]
    figures = [
        ("Reward", "The mean of each step's responses.", charts.rewards(runs)),
        ("Evaluation", "The mean reward on each set.", charts.evaluations(runs)),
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
        ("Where the prompts went", "Every one that was admitted.", charts.prompt_outcomes(runs)),
        ("Timeline", "The last steps. Gaps are waiting.", charts.timeline(runs)),
    ]
    drawn = [
        (title, caption, figure.to_html(OPTIONS, include_plotlyjs=False, full_html=False))
        for title, caption, figure in figures
        if figure.data and (title == "Evaluation" or any(run.metrics for run in runs))
    ]
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(page)
    summaries = [_summary(run, charts.colour(number)) for number, run in enumerate(runs)]
    return template.render(runs=summaries, figures=drawn, plotly=get_plotlyjs())


def _summary(run: ReportedRun, colour: str) -> dict[str, object]:
    settings = ", ".join(f"{name}={value}" for name, value in run.config.staleness)
    state = " and running" if run.folder.is_live() else ""
    return {
        "name": run.name,
        "colour": colour,
        "about": f"{len(run.metrics):,} of {run.config.run.steps:,} steps{state}; {settings}",
        "verdict": verdict(run.config, run.metrics),
        "examples": examples_of(run),
    }
