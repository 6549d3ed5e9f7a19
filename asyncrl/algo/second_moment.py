"""M2PO masks a step's most extreme tokens until the others' mean squared log-ratio is small.

The limit holds for the whole step, over all ranks and micro-batches. Each of those therefore counts
its tokens in a histogram, and the sum of the histograms gives one cutoff for all.
"""

import math

import torch
from torch import Tensor

from asyncrl.algo.tokens import Tokens

BINS_AN_OCTAVE = 64  # this puts the cutoff within 1.1% of the one that sorting would give
LOWEST_OCTAVE, OCTAVES = -24, 34
BINS = BINS_AN_OCTAVE * OCTAVES


def squares_at_risk(tokens: Tokens) -> Tensor:
    """Square the log-ratios that have moved the way their advantage pushes. The others get 0."""
    log_ratio = tokens.proximal_logprobs - tokens.sampler_logprobs
    return log_ratio.square().where(log_ratio * tokens.advantages > 0, 0.0)


def histogram_of(tokens: Tokens) -> Tensor:
    """Return the count and the sum of the squares at risk in each bin, as two rows."""
    squares = squares_at_risk(tokens).double().nan_to_num()
    bins = ((squares.log2() - LOWEST_OCTAVE) * BINS_AN_OCTAVE).clamp(0, BINS - 1).long()
    values = torch.stack([(squares > 0).double(), squares])
    return values.new_zeros(2, BINS).index_add_(1, bins, values)


def cutoff_of(histogram: Tensor, limit: float) -> float:
    """Return the square from which tokens are masked, so that the rest average at most `limit`."""
    counts, sums = histogram.cumsum(dim=1)
    kept = int((sums <= limit * counts).cumprod(dim=0).sum())
    return math.inf if kept == BINS else 2 ** (LOWEST_OCTAVE + kept / BINS_AN_OCTAVE)
