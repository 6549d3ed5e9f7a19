"""Corrections make up for the sampler being another policy than the one the loss starts from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.algo.second_moment import squares_at_risk
from asyncrl.algo.tokens import Tokens, ratio_of
from asyncrl.config.algo import AlgoSettings


class Correction(NamedTuple):
    """A correction holds each token's importance weight, and whether it was capped or masked."""

    weights: Tensor
    capped: Tensor
    masked: Tensor  # true for tokens that are left out of the loss altogether


def correct(tokens: Tokens, settings: AlgoSettings, m2_cutoff: float = math.inf) -> Correction:
    """Weigh each token by the proximal policy over the sampler, as `algo.correction` says."""
    log_ratio = tokens.proximal_logprobs - tokens.sampler_logprobs
    if settings.correction == "sequence":
        log_ratio = tokens.response_sum(log_ratio)
    elif settings.correction == "none" or settings.loss_needs.pairs:
        log_ratio = torch.zeros_like(log_ratio)
    ratio, masked = ratio_of(log_ratio), _rejected(tokens, settings)
    if settings.correction == "m2po":  # M2PO's mask takes the place of a cap
        masked |= squares_at_risk(tokens) >= m2_cutoff
        return Correction(ratio, torch.zeros_like(masked), masked)
    if settings.correction == "band":
        masked |= (ratio < settings.ratio_floor) | (ratio > settings.ratio_cap)
    capped = (ratio > settings.ratio_cap) & ~masked
    return Correction(ratio.clamp(max=settings.ratio_cap), capped, masked)


def interpolate(logprobs: Tensor, sampler_logprobs: Tensor, lags: Tensor) -> Tensor:
    """Guess the previous version's log-probabilities, on the line from the sampler's to these."""
    share = (lags - 1).clamp(min=0) / lags.clamp(min=1)
    return sampler_logprobs + share * (logprobs - sampler_logprobs)


def _rejected(tokens: Tokens, settings: AlgoSettings) -> Tensor:
    judged = tokens.proximal_logprobs
    if settings.method.proximal == "sampler":  # the sampler's ratio to itself would always be 1
        judged = tokens.logprobs.detach()
    limit = math.log(settings.reject_beyond or math.inf)
    return tokens.response_mean(judged - tokens.sampler_logprobs).abs() > limit
