"""The importance-weighted policy gradient. All tensors have one entry for each token."""

from torch import Tensor


def truncated_ratio(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """min(p / p_sampler, cap), as a constant."""
    return (logprobs.detach() - sampler_logprobs).exp().clamp(max=cap)


def policy_gradient(logprobs: Tensor, advantages: Tensor, weights: Tensor) -> Tensor:
    """Each token's loss. A step minimises their mean over all of its response tokens."""
    return -weights * advantages * logprobs
