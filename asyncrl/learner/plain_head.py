"""This module scores tokens for an output layer that has a bias or a cap on its logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from asyncrl.learner.logprobs import Targets
from asyncrl.models.recompute import recomputed


def plain_scores(hidden: Tensor, logits_of: Callable[[Tensor], Tensor], targets: Targets) -> Tensor:
    """Return what `token_scores` does. Each chunk's logits are computed again for the gradient."""

    def score(part: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        logprobs = logits_of(part).log_softmax(dim=1)
        entropies = -(logprobs.exp() * logprobs).sum(dim=1)
        return torch.stack([logprobs[rows, tokens], entropies[rows]])

    scores = [hidden[:0, 0].float().expand(2, 0)]  # An empty pack needs a backward pass too.
    for chunk, here in targets.chunks():
        inputs = (hidden[chunk], targets.rows[here] - chunk.start, targets.tokens[here])
        scores.append(recomputed(score, *inputs))
    return torch.cat(scores, dim=1)
