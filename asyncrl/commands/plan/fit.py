"""This module fits the simulation's costs to the timeline of a past run."""

import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from asyncrl.commands.plan.costs import Costs, pipeline_factor
from asyncrl.config import load_config
from asyncrl.errors import ConfigError
from asyncrl.records.files import read_rows
from asyncrl.records.folder import RunFolder

LEAST_STEPS = 3
SAMPLING_COUNTS = ("decode_steps", "tokens", "context_tokens", "prefill_tokens")


def fit_costs(*folders: RunFolder) -> Costs:
    """Fit costs to the timelines of these runs, which must have the same model and layout."""
    config = load_config(folders[0].config)
    spans: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for folder in folders:
        metrics = read_rows(folder.metrics)
        for span in read_rows(folder.timeline) if len(metrics) >= LEAST_STEPS else []:
            is_warm = span["end_s"] > metrics[0]["time_s"]
            if is_warm or span["activity"] in ("loading", "publishing"):
                spans[span["activity"]].append(span)
    if not all(spans[activity] for activity in ("sampling", "training", "updating", "loading")):
        raise ConfigError(
            f"{folder.root} has too little to fit costs to: it takes {LEAST_STEPS} steps or more, "
            "with sampling after the first."
        )

    sampling, training = spans["sampling"], spans["training"]
    counts = [[span.get(name, 0) for name in SAMPLING_COUNTS] for span in sampling]
    step_s, token_s, context_s, prefill_s = _fit(counts, sampling)
    copies, work = config.learner.data_parallel, []
    for span in training:
        factor = pipeline_factor(config.learner, copies, span["tokens"]) / copies
        work.append([span["tokens"] > 0, factor * span["tokens"], factor * span["pairs"]])
    round_s, train_s, pair_s = _fit(work, training)
    scores = sum(span.get("scores", 0) for span in sampling)
    cache_tokens = config.rollout.sglang_args.get("max_total_tokens")
    return Costs(
        decode_step_s=step_s or 1e-9,
        decode_token_s=token_s,
        context_token_s=context_s,
        train_token_s=train_s,
        train_pair_s=pair_s,
        train_round_s=round_s,
        update_s=_median(spans["updating"]),
        publish_s=_median(spans["publishing"]),
        prefill_token_s=prefill_s,
        cache_tokens=cache_tokens if isinstance(cache_tokens, int) else None,
        score_s=sum(span.get("scoring_s", 0) for span in sampling) / max(scores, 1),
        load_s=_median(spans["loading"]),
        fetch_s=_median(spans["loading"], "fetch_s"),
    )


def _median(spans: list[dict[str, Any]], name: str = "seconds") -> float:
    return statistics.median([span[name] for span in spans] or [0.0])


def _fit(counts: list[list[float]], spans: list[dict[str, Any]]) -> list[float]:
    """Fit the seconds that each kind of count takes, by least squares.

    A kind whose cost comes out negative is left out, and the rest are fitted again.
    """
    matrix, seconds = np.array(counts, float), np.array([span["seconds"] for span in spans])
    scales = matrix.max(axis=0)
    used, costs = scales > 0, np.zeros(len(scales))
    while used.any():
        costs[used] = np.linalg.lstsq(matrix[:, used] / scales[used], seconds, rcond=None)[0]
        if costs.min() >= 0:
            break
        used[costs.argmin()] = False
        costs[:] = 0
    return (costs / np.where(used, scales, 1)).tolist()
