"""This module measures a run's throughput over some of its steps, from what it recorded."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.launch.local import visible_gpus
from asyncrl.launch.placement import devices_of
from asyncrl.launch.preflight import CheckedRun
from asyncrl.models.flops import flops_of
from asyncrl.queue.scheduler.rounds import pass_size
from asyncrl.records.files import read_rows

SHARES_OF_TIME = {"rollout_idle": "busy/replicas", "learner_idle": "busy/learner"}


@dataclass
class StepWork:
    """This record counts the useful work of one step, in sampling and in training."""

    tokens: int = 0  # the tokens that reached the loss
    flops: float = 0.0
    responses: int = 0
    passed: int = 0  # the responses that needed a forward and backward pass


def measure(
    checked: CheckedRun, warmup: int, steps: int, peak_flops: float | None
) -> dict[str, Any]:
    """Return the figures of the steps after the warm-up. `peak_flops` is that of one device."""
    config, rows = checked.config, read_rows(checked.folder.metrics)[warmup : warmup + steps]
    seconds, works = sum(row["step_s"] for row in rows), [work_of(checked, x["step"]) for x in rows]
    tokens, flops = sum(work.tokens for work in works), sum(work.flops for work in works)
    lags = [(row["lag/mean"] or 0) * work.tokens for row, work in zip(rows, works, strict=True)]
    devices = devices_of(config)
    if config.run.device == "cuda" and config.run.launcher == "local":
        devices = min(devices, len(visible_gpus()))  # an embedded engine may share one
    figures = {
        "max_lag": config.staleness.max_lag,
        "overdue": config.staleness.overdue,
        "devices": devices,
        "step_s": seconds / steps,
        "tokens": tokens,
        "tokens_per_s": tokens / seconds,
        "tokens_per_s_per_device": tokens / seconds / devices,
        "with_pass": sum(x.passed for x in works) / sum(x.responses for x in works),
        "flops_per_s": flops / seconds,
        "mfu": flops / seconds / devices / peak_flops if peak_flops else None,
        "mean_lag": sum(lags) / tokens,
        "greatest_lag": max(row["lag/max"] or 0 for row in rows),
    }
    for name, busy in SHARES_OF_TIME.items():
        figures[name] = max(0.0, 1 - sum(row[busy] * row["step_s"] for row in rows) / seconds)
    return figures


def work_of(checked: CheckedRun, step: int, shares: bool = True) -> StepWork:
    """Count a forward pass to sample each response, and three to train each that needs a pass.

    A critic adds three more, without the output layer. With `shares`, a group's prompt counts
    once. Recomputing of any kind never counts.
    """
    columns = ["group", "advantage", "prompt_tokens", "loss_mask"]
    table = pq.read_table(checked.folder.samples_of(step), columns=columns)
    numbers = [table["group"], table["advantage"], *map(pc.list_value_length, table.columns[2:])]
    groups = defaultdict(list)
    for group, advantage, prompt, length in zip(*(x.to_pylist() for x in numbers), strict=True):
        groups[group, prompt].append((length, advantage))

    each, needs = flops_of(checked.model.architecture), needs_of(checked.config)
    work = StepWork(tokens=pc.sum(pc.list_flatten(table["loss_mask"])).as_py())
    for (_, prompt), responses in groups.items():
        sampled = [length for length, _ in responses]
        trained = [length for length, advantage in responses if needs.needs_pass(advantage)]
        work.responses, work.passed = work.responses + len(sampled), work.passed + len(trained)
        for passes, with_head, lengths in ((1, 1, sampled), (3 + 3 * needs.has_critic, 3, trained)):
            tokens, pairs = pass_size(prompt, lengths, shares)
            work.flops += passes * (each.layers * tokens + each.pair * pairs)
            work.flops += with_head * each.head * sum(lengths)
    return work


def not_in_flops(config: Config) -> list[str]:
    """Name the objective's work that is in the times, and that `work_of` leaves out."""
    parts = {
        "the reference's pass": needs_of(config).has_reference,
        "ReMax's greedy responses": config.algo.method.advantage == "remax",
        "the teacher's scoring": config.distils,
    }
    names = " and ".join(name for name, is_used in parts.items() if is_used)
    return [f"The times include {names}, and the utilisation does not."] if names else []
