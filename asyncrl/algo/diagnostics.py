"""Figures about a step's tokens are kept as sums, so that micro-batches and ranks add up."""

import math
from collections import Counter

import torch

from asyncrl.algo.distillation import teacher_sums
from asyncrl.algo.objective import Objective, k3
from asyncrl.algo.tokens import Tokens

MEANS = (
    "entropy",
    "mismatch/abs_logprob_gap",
    "mismatch/kl",
    "ratio/capped",
    "loss/clipped",
    "loss/masked",
    "kl/reference",
)
OF_PAIRS = ("preference/accuracy", "preference/margin")
LOG_LIMIT = 300.0  # the exponential of this limit, squared, still fits a float64


@torch.no_grad()
def sums_of(tokens: Tokens, result: Objective) -> dict[str, float]:
    """Return one micro-batch's sums, from which `metrics_of` makes the step's figures."""
    log_ratio = (tokens.logprobs - tokens.sampler_logprobs).double()
    gaps = log_ratio.abs()
    by_token = result.by_token | {
        "entropy": tokens.entropy,
        "mismatch/abs_logprob_gap": gaps,
        "mismatch/kl": k3(log_ratio),
    }
    sums = {name: values.sum() for name, values in by_token.items()} | {"loss": result.total}
    sums |= teacher_sums(tokens)
    for name, values in result.by_response.items():
        sums[name] = (values / tokens.response_sum(torch.ones_like(log_ratio))).sum()
    by_response = log_ratio.new_zeros(len(tokens.responses.unique()))
    by_response.index_add_(0, tokens.responses, log_ratio)
    for unit, logs in (("tokens", log_ratio), ("responses", by_response)):
        ratios = logs.clamp(-LOG_LIMIT, LOG_LIMIT).exp()
        sums[unit] = ratios.new_full((), len(ratios))
        sums[f"ratios of {unit}"] = ratios.sum()
        sums[f"squares of {unit}"] = ratios.square().sum()
    for lag in tokens.lags.unique().tolist():
        is_at_lag = tokens.lags == lag
        sums[f"tokens at lag {lag}"] = is_at_lag.sum()
        # `where` is used because indexing by a mask would wait for the GPU.
        sums[f"gaps at lag {lag}"] = gaps.where(is_at_lag, 0.0).sum()
    values = torch.stack([value.double() for value in sums.values()])  # one wait for the device
    return dict(zip(sums, values.tolist(), strict=True))


def metrics_of(sums: Counter[str], of_pairs: bool = False) -> dict[str, float]:
    """Turn a step's sums into its metrics. A figure with nothing behind it is NaN."""
    metrics = {name: sums.get(name, math.nan) / (sums["tokens"] or math.nan) for name in MEANS}
    for unit in ("tokens", "responses"):
        mean = sums[f"ratios of {unit}"] / (sums[unit] or math.nan)
        mean_square = sums[f"squares of {unit}"] / (sums[unit] or math.nan)
        metrics[f"ratio/ess_{unit}"] = mean * mean / mean_square
    if sums["tokens with a teacher"]:
        metrics["kl/teacher"] = sums["kl/teacher"] / sums["tokens with a teacher"]
    if of_pairs:
        metrics |= {name: sums[name] / (sums["responses"] or math.nan) for name in OF_PAIRS}
        metrics["preference/pairs"] = sums["responses"] / 2
    lags = [int(name.split()[-1]) for name in sums if name.startswith("tokens at lag")]
    for lag in sorted(lags):
        gap = sums[f"gaps at lag {lag}"] / sums[f"tokens at lag {lag}"]
        metrics[f"mismatch/gap_at_lag_{lag}"] = gap
    return metrics | {"tokens/trained": sums["tokens"]}
