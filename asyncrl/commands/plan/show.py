"""This module presents a forecast, as text for people and as JSON."""

import itertools
from dataclasses import asdict
from typing import Any

from rich.table import Column

from asyncrl.commands.plan.outcome import Outcome
from asyncrl.commands.plan.search import Forecast
from asyncrl.commands.text_table import table_lines
from asyncrl.config import Config

HEADINGS = (
    "sample:train\nGPUs",
    "max\nlag",
    "overdue",
    "s/step",
    "trained\ntokens/s",
    "against\nsync",
    "idle:\nrollout",
    "idle:\nlearner",
    "lag:\nmean",
    "lag:\np50/p99/max",
    "tokens\nwasted",
    "prompts\nlost",
)


def overrides_of(outcome: Outcome) -> list[str]:
    """Return the `key=value` overrides that make a run use this outcome's choice."""
    choice = outcome.choice
    return [
        f"rollout.replicas={choice.replicas}",
        f"learner.data_parallel={choice.data_parallel}",
        f"staleness.max_lag={choice.max_lag}",
        f"staleness.overdue={choice.overdue}",
    ]


def as_text(config: Config, forecast: Forecast) -> list[str]:
    """Return the lines of the forecast's table and caveats. The last has the overrides to use."""
    sections = {
        "Synchronous, with all GPUs in both phases": [forecast.synchronous],
        "As configured": [forecast.configured] if forecast.configured else [],
        "By split": forecast.by_split,
        "By bound and rule, on the best splits": forecast.by_rule,
        "Recommended": [forecast.recommended],
    }
    lines = _table(config, sections, forecast.synchronous)
    if forecast.recommended.choice.overdue == "split":
        lines.append("split does not train the first tokens of the longest responses: a bias.")
    if forecast.recommended.choice.data_parallel < config.learner.data_parallel:
        lines.append("Fewer copies may each need more memory: see what asyncrl check estimates.")
    if forecast.recommended.tokens_per_s < forecast.synchronous.tokens_per_s:
        lines.append(
            "On these GPUs, a trainer that shares them between the phases would be faster."
        )
    return [*lines, "", " ".join(overrides_of(forecast.recommended))]


def as_json(forecast: Forecast) -> dict[str, Any]:
    return {
        "synchronous": _record(forecast.synchronous),
        "configured": forecast.configured and _record(forecast.configured),
        "choices": [_record(outcome) for outcome in forecast.by_split + forecast.by_rule],
        "recommended": _record(forecast.recommended),
        "overrides": overrides_of(forecast.recommended),
    }


def _record(outcome: Outcome) -> dict[str, Any]:
    figures = asdict(outcome)
    choice = figures.pop("choice")
    del choice["colocated"]
    return choice | figures | {"mean_lag": outcome.mean_lag}


def _table(config: Config, sections: dict[str, list[Outcome]], baseline: Outcome) -> list[str]:
    """Lay out all outcomes as one table, with each section's title above its rows."""
    rows = [_cells(config, x, baseline) for outcomes in sections.values() for x in outcomes]
    table = table_lines([Column(heading, justify="right") for heading in HEADINGS], rows)
    lines, body = table[: -len(rows)], iter(table[-len(rows) :])
    for title, outcomes in sections.items():
        if outcomes:  # a cell of rich's cannot span the columns, so a title goes between its lines
            lines += ["", title, *itertools.islice(body, len(outcomes))]
    return lines


def _cells(config: Config, outcome: Outcome, baseline: Outcome) -> tuple[str, ...]:
    choice, learner = outcome.choice, config.learner
    sampling = choice.replicas * config.rollout.tensor_parallel
    training = choice.data_parallel * learner.ranks // learner.data_parallel
    so_far = list(itertools.accumulate(outcome.lags))
    median, p99 = (sum(fraction < quantile for fraction in so_far) for quantile in (0.5, 0.99))
    return (
        f"{sampling}:{training}",
        str(choice.max_lag),
        choice.overdue,
        f"{outcome.step_s:,.{1 if outcome.step_s > 10 else 2}f}",
        f"{outcome.tokens_per_s:,.0f}",
        f"{outcome.tokens_per_s / baseline.tokens_per_s:.2f}x",
        f"{outcome.rollout_idle:.0%}",
        f"{outcome.learner_idle:.0%}",
        f"{outcome.mean_lag:.1f}",
        f"{median}/{p99}/{len(outcome.lags) - 1}",
        f"{outcome.tokens_wasted:.0%}",
        f"{outcome.prompts_lost:.0%}",
    )
