"""This module presents a forecast, as text for people and as JSON."""

import heapq
import itertools
from dataclasses import asdict
from typing import Any

from rich.table import Column

from asyncrl.commands.plan.outcome import Outcome
from asyncrl.commands.plan.search import Forecast
from asyncrl.commands.text_table import table_lines
from asyncrl.config import Config

WORTH_A_MENTION = 1.25  # a higher lag is mentioned above this multiple of the throughput
HEADINGS = (
    "sample:train\nGPUs",
    "max\nlag",
    "lead",
    "publish\nevery",
    "max\nrunning",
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
        f"staleness.lead={choice.lead}",
        f"staleness.publish_every={choice.publish_every}",
        f"staleness.overdue={choice.overdue}",
        f"rollout.max_running={choice.max_running}",
    ]


def as_text(config: Config, forecast: Forecast, basis: list[str], in_full: bool) -> list[str]:
    """Return the recommendation, a table, the `basis` and caveats, and last the overrides."""
    best, baseline = forecast.recommended, forecast.synchronous
    sampling, training = _gpus_of(config, best)
    lines = [
        f"Recommended: {sampling} GPUs sample and {training} train, with max_lag="
        f"{best.choice.max_lag}, lead={best.choice.lead} and overdue=wait, which has no bias.",
        f"That is {best.tokens_per_s / baseline.tokens_per_s:.1f} times as fast as synchronous "
        f"training, at a mean lag of {best.mean_lag:.1f}.",
        "",
    ]
    waiting = [outcome for outcome in forecast.choices if outcome.choice.overdue == "wait"]
    fresher = [outcome for outcome in waiting if outcome.mean_lag <= best.mean_lag - 0.5]
    faster = [outcome for outcome in waiting if outcome.tokens_per_s > 1.01 * best.tokens_per_s]
    sections = {
        "Recommended": [best],
        "Fresher, and slower": heapq.nlargest(1, fresher, lambda outcome: outcome.tokens_per_s),
        "The fastest without a bias": heapq.nlargest(1, faster, lambda x: x.tokens_per_s),
        "As configured": [forecast.configured] if forecast.configured else [],
        "Synchronous, with all GPUs in both phases": [baseline],
        "All that were simulated": forecast.choices if in_full else [],
    }
    lines += [*_table(config, sections, baseline), "", *basis]
    for fastest in sections["The fastest without a bias"]:
        if (gain := fastest.tokens_per_s / best.tokens_per_s) > WORTH_A_MENTION:
            lines.append(
                f"A mean lag of {fastest.mean_lag:.1f} would be {gain:.1f} times as fast. If your "
                "task tolerates that, plan again with a staleness.max_lag above it."
            )
    if forecast.unfit_copies:
        counts = ", ".join(map(str, forecast.unfit_copies))
        lines.append(f"The learner does not fit its GPUs at learner.data_parallel={counts}.")
    if best.tokens_per_s < baseline.tokens_per_s:
        lines.append(
            "On these GPUs, a trainer that shares them between the phases would be faster."
        )
    if not in_full:
        lines.append(f"--all shows all {len(forecast.choices)} settings that were simulated.")
    return [*lines, "", " ".join(overrides_of(best))]


def as_json(forecast: Forecast) -> dict[str, Any]:
    return {
        "synchronous": _record(forecast.synchronous),
        "configured": forecast.configured and _record(forecast.configured),
        "choices": [_record(outcome) for outcome in forecast.choices],
        "recommended": _record(forecast.recommended),
        "overrides": overrides_of(forecast.recommended),
    }


def _record(outcome: Outcome) -> dict[str, Any]:
    figures = asdict(outcome)
    choice = figures.pop("choice")
    del choice["colocated"]
    choice |= {"lead": round(figures.pop("mean_lead")), "lead_is_auto": choice["lead"] == "auto"}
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


def _gpus_of(config: Config, outcome: Outcome) -> tuple[int, int]:
    """Count the GPUs that sample, and those that train."""
    choice, copy = outcome.choice, config.learner.ranks // config.learner.data_parallel
    return choice.replicas * config.rollout.tensor_parallel, choice.data_parallel * copy


def _cells(config: Config, outcome: Outcome, baseline: Outcome) -> tuple[str, ...]:
    choice, (sampling, training) = outcome.choice, _gpus_of(config, outcome)
    so_far = list(itertools.accumulate(outcome.lags))
    median, p99 = (sum(fraction < quantile for fraction in so_far) for quantile in (0.5, 0.99))
    return (
        f"{sampling}:{training}",
        str(choice.max_lag),
        f"auto ({outcome.mean_lead:.0f})" if choice.lead == "auto" else str(choice.lead),
        str(choice.publish_every),
        str(choice.max_running),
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
