"""This module defines what a loss gets to see, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LOG_RATIO_LIMIT = 20.0


@dataclass(frozen=True)
class Tokens:
    """These are the sampled tokens of some whole responses. Each tensor has an entry for each."""

    logprobs: Tensor  # under the policy in training; only this and `entropy` carry a gradient
    entropy: Tensor
    sampler_logprobs: Tensor
    proximal_logprobs: Tensor
    advantages: Tensor
    lags: Tensor
    responses: Tensor  # the response that each token belongs to, counted from 0
    groups: Tensor  # each token's group, which is whole here only if the loss declares that need
    ids: Tensor  # each token's id in the vocabulary
    streams: Mapping[str, Tensor]  # the streams that the settings want, by name

    @property
    def ratio(self) -> Tensor:
        """The ratio is the probability under the policy in training over the proximal one."""
        return ratio_of(self.logprobs - self.proximal_logprobs)

    def response_sum(self, values: Tensor) -> Tensor:
        """Give each token the sum of the values over its response."""
        return torch.zeros_like(values).index_add(0, self.responses, values)[self.responses]

    def response_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of the values over its response."""
        return self.response_sum(values) / self.response_sum(torch.ones_like(values))


class TokenLoss(NamedTuple):
    """A loss returns each token's value, and whether it clipped that token."""

    loss: Tensor
    clipped: Tensor
    by_response: Mapping[str, Tensor] = {}  # figures whose means over responses are metrics


def unclipped(loss: Tensor) -> TokenLoss:
    """Mark a loss as having clipped no token."""
    return TokenLoss(loss, torch.zeros_like(loss, dtype=torch.bool))


def ratio_of(log_ratio: Tensor) -> Tensor:
    """Exponentiate a log-ratio, which is clamped first so that the result stays finite."""
    return log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
