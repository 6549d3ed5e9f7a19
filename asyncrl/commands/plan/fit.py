"""This module fits the simulation's costs to the timeline of a past run."""

from collections import defaultdict
from typing import Any

from asyncrl.commands.plan.costs import Costs, pipeline_factor
from asyncrl.commands.plan.passes import passes_of
from asyncrl.config import load_config
from asyncrl.errors import ConfigError
from asyncrl.queue.scheduler.measured import fit_sampling, fit_seconds, median_of
from asyncrl.records.files import read_rows
from asyncrl.records.folder import RunFolder

LEAST_STEPS = 3


def fit_costs(*folders: RunFolder) -> Costs:
    """Fit costs to the timelines of these runs, which must have the same model and layout."""
    config = load_config(folders[0].config)
    if config.is_supervised:
        raise ConfigError(
            f"{folders[0].root} is a run of asyncrl sft, and has no costs of sampling."
        )
    spans: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for folder in folders:
        # The policy makes no pass while the critic warms up.
        metrics = read_rows(folder.metrics)[config.critic.warmup_steps :]
        for span in read_rows(folder.timeline) if len(metrics) >= LEAST_STEPS else []:
            is_warm = span["end_s"] > metrics[0]["time_s"]
            if is_warm or span["activity"] in ("loading", "publishing"):
                spans[span["activity"]].append(span)
    if not all(spans[activity] for activity in ("sampling", "training", "updating", "loading")):
        raise ConfigError(
            f"{folder.root} has too little to fit costs to: it takes {LEAST_STEPS} steps or more, "
            "after any warm-up of the critic, with sampling after the first."
        )

    sampling, training = spans["sampling"], spans["training"]
    copies, work = config.learner.data_parallel, []
    for span in training:
        factor = pipeline_factor(config.learner, copies, span["tokens"]) / copies
        work.append([span["tokens"] > 0, factor * span["tokens"], factor * span["pairs"]])
    round_s, train_s, pair_s = fit_seconds(work, [span["seconds"] for span in training])
    update_s, closing_s = median_of(spans["updating"]), 0.0
    if passes_of(config).when_full:  # The timeline does not tell those passes from the update.
        tokens = sum(each[1] for each in work)
        update_s, closing_s = 0.0, sum(x["seconds"] for x in spans["updating"]) / max(tokens, 1)
    scores = sum(span.get("scores", 0) for span in sampling)
    cache_tokens = config.rollout.sglang_args.get("max_total_tokens")
    return Costs(
        **fit_sampling(sampling)._asdict(),
        train_token_s=train_s,
        train_pair_s=pair_s,
        train_round_s=round_s,
        closing_token_s=closing_s,
        update_s=update_s,
        publish_s=median_of(spans["publishing"]),
        cache_tokens=cache_tokens if isinstance(cache_tokens, int) else None,
        score_s=sum(span.get("scoring_s", 0) for span in sampling) / max(scores, 1),
        load_s=median_of(spans["loading"]),
        fetch_s=median_of(spans["loading"], "fetch_s"),
    )
