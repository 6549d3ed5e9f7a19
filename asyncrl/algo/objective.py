"""A step minimises a sum over its micro-batches, divided by one number when it closes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.algo.corrections import correct
from asyncrl.algo.losses import Loss
from asyncrl.algo.streams import reference_logprobs
from asyncrl.algo.tokens import Tokens, ratio_of
from asyncrl.config.algo import Aggregation, AlgoSettings

KL_LIMIT = 10.0


class Objective(NamedTuple):
    """This record holds one micro-batch's share of what the step minimises."""

    total: Tensor
    by_token: dict[str, Tensor]  # figures whose means are metrics
    by_response: Mapping[str, Tensor]  # these figures are averaged over responses instead


def objective(
    tokens: Tokens, loss: Loss, settings: AlgoSettings, m2_cutoff: float = math.inf
) -> Objective:
    """Weigh and mask the tokens' losses, add the entropy and KL terms, and sum them."""
    method = settings.method
    own, correction = loss(tokens, method), correct(tokens, settings, m2_cutoff)
    by_token = {
        "loss/clipped": own.clipped,
        "loss/masked": correction.masked,
        "ratio/capped": correction.capped,
    }
    losses = correction.weights * own.loss
    if settings.entropy_coef:
        losses = losses - settings.entropy_coef * tokens.entropy
    if (reference := tokens.streams.get(reference_logprobs.STREAM.name)) is not None:
        by_token["kl/reference"] = k3(reference - tokens.logprobs).clamp(max=KL_LIMIT)
    if settings.kl_coef:
        losses = losses + settings.kl_coef * by_token["kl/reference"]
    if method.aggregation == "sequence_mean":
        losses = losses / tokens.response_sum(torch.ones_like(losses))
    return Objective((losses * ~correction.masked).sum(), by_token, own.by_response)


def denominator(aggregation: Aggregation, lengths: list[int], max_new_tokens: int) -> int:
    """Count the divisor from all of a step's responses, however they are masked or split up."""
    responses = sum(length > 0 for length in lengths)
    counts = {
        "token_mean": sum(lengths),
        "sequence_mean": responses,
        "constant": responses * max_new_tokens,
    }
    return max(counts[aggregation], 1)


def k3(log_ratio: Tensor) -> Tensor:
    """Estimate KL(q, p) from log(p / q) of tokens drawn from q. No estimate is negative."""
    return ratio_of(log_ratio) - 1 - log_ratio
