"""These functions turn a reward for each token into an advantage for each token.

Their tensors hold the sampled tokens of several sequences in a row, so observations are skipped.
`is_last` marks the end of each sequence, after which nothing more is earned.
"""

from torch import Tensor
from torch.nn.functional import pad


def discounted_sums(values: Tensor, is_last: Tensor, discount: float) -> Tensor:
    """Add to each value the later ones of its sequence, each discounted by its distance.

    Each turn of the loop doubles the reach of the sums, so 32,768 tokens take 15 turns.
    """
    factors, reach = discount * (~is_last).to(values.dtype), 1
    while reach < len(values):
        values = values + factors * _ahead(values, reach)
        factors, reach = factors * _ahead(factors, reach), 2 * reach
    return values


def gae(rewards: Tensor, values: Tensor, is_last: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the generalised advantage estimate. A token's value is that of the state before it."""
    errors = rewards + gamma * _ahead(values, 1) * ~is_last - values
    return discounted_sums(errors, is_last, gamma * lam)


def _ahead(values: Tensor, distance: int) -> Tensor:
    return pad(values, (0, distance))[distance:]
