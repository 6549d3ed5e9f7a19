"""What a loss gets to see."""

from dataclasses import dataclass

import torch
from torch import Tensor

LOG_RATIO_LIMIT = 20.0


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of some whole responses. Each tensor has an entry for each token."""

    logprobs: Tensor  # of the policy in training. Only this and `entropy` carry a gradient
    entropy: Tensor
    sampler_logprobs: Tensor
    proximal_logprobs: Tensor
    advantages: Tensor
    lags: Tensor
    responses: Tensor  # which response it belongs to, counted from 0

    @property
    def ratio(self) -> Tensor:
        """The policy in training over the proximal one."""
        return ratio_of(self.logprobs - self.proximal_logprobs)

    def response_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its response."""
        return torch.zeros_like(values).index_add(0, self.responses, values)[self.responses]

    def response_mean(self, values: Tensor) -> Tensor:
        return self.response_sum(values) / self.response_sum(torch.ones_like(values))


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
