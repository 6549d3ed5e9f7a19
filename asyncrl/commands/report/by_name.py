"""This module charts the metrics whose names a run chooses: its sources', tools' and env's."""

import plotly.graph_objects as go

from asyncrl.commands.report.charts import DASHES, as_label, colour, empty_figure
from asyncrl.commands.report.curves import MOST_POINTS, Chart
from asyncrl.commands.report.settings import Setting
from asyncrl.records.metrics.step import REWARD_BY_SOURCE, SHARE_BY_SOURCE

MOST_LINES = 40  # of one run in one chart
# Each chart has its metrics' prefix, a title, a caption, its axis, and the fewest lines it needs.
CHARTS = (
    (REWARD_BY_SOURCE, "Reward by source", "In training, over the last few steps.", "reward", 2),
    (SHARE_BY_SOURCE, "Sources", "Each one's share of the trained groups.", "share", 2),
    ("tools/", "Tools", "The mean for an episode.", "", 1),
    ("env/", "Environments", "The mean of each number that they returned.", "", 1),
)


def all_of(settings: list[Setting]) -> list[Chart]:
    """Chart each setting's first seed. A chart that has nothing to show is left out."""
    charts = []
    for prefix, title, caption, up, fewest in CHARTS:
        names = [_names_after(prefix, setting) for setting in settings]
        if (most := max(map(len, names))) >= fewest:
            cut = f" The first {MOST_LINES} are shown." if most > MOST_LINES else ""
            charts.append((title, caption + cut, _lines(settings, prefix, names, up)))
    return charts


def _names_after(prefix: str, setting: Setting) -> list[str]:
    keys = set[str]().union(*setting.runs[0].metrics)
    return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))


def _lines(settings: list[Setting], prefix: str, names: list[list[str]], up: str) -> go.Figure:
    """Colours tell the names of a single setting apart, and dashes those of several."""
    figure, is_alone = empty_figure("step", up), len(settings) == 1
    for number, (setting, own) in enumerate(zip(settings, names, strict=True)):
        for place, name in enumerate(own[:MOST_LINES]):
            series = setting.runs[0].smoothed(prefix + name)
            every = 1 + len(series.steps) // MOST_POINTS
            short = "/".join(name.split("/")[-2:])  # A source without a name has its whole path.
            figure.add_scatter(
                x=series.steps[::every].tolist(),
                y=series.values[::every].tolist(),
                name=as_label(short if is_alone else f"{setting.name}: {short}"),
                marker_color=colour(place if is_alone else number),
                line_dash=DASHES[0 if is_alone else place % len(DASHES)],
            )
    return figure.update_layout(hoverlabel_namelength=-1)
