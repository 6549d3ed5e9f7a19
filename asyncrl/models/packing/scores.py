"""This module computes attention that has a window, sinks or a cap on its scores."""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionOptions(NamedTuple):
    """These options are all that a model may ask of one layer's causal attention."""

    scale: float | None = None  # None stands for one over the root of the head size.
    window: int | None = None  # A token sees so many tokens, of which it is the last.
    sinks: Tensor | None = None  # Each head has a score that takes weight and adds no value.
    cap: float | None = None  # Scores are squeezed below this by a tanh.

    @property
    def is_usual(self) -> bool:
        return self.window is None and self.sinks is None and self.cap is None


def attend_by_scores(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions
) -> Tensor:
    """Attend with queries of [..., key heads, heads of each, tokens, size].

    Keys and values are [..., key heads, tokens, size]. `visible` must include the window.
    """
    scale = options.scale or query.shape[-1] ** -0.5
    scores = (query.flatten(-3, -2) @ key.mT).float().unflatten(-2, query.shape[-3:-1]) * scale
    if options.cap is not None:
        scores = (scores / options.cap).tanh() * options.cap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.float().view(*query.shape[-4:-2], 1, 1))
    weights = (scores - total).exp().to(value.dtype)
    return (weights.flatten(-3, -2) @ value).view(*query.shape[:-1], -1)
