"""These functions turn a group's rewards into its advantages.

Equal rewards give exact zeros, which need no pass.
"""

import statistics
from collections.abc import Callable, Sequence

EPSILON = 1e-6


def dr_grpo(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean from each reward."""
    mean = statistics.mean(rewards)  # exact, unlike a sum of floats
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean from each reward, and divide by the standard deviation."""
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 1.0
    return [centred / (spread + EPSILON) for centred in dr_grpo(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """Subtract from each reward the mean of the others."""
    factor = len(rewards) / max(len(rewards) - 1, 1)
    return [centred * factor for centred in dr_grpo(rewards)]


def remax(rewards: Sequence[float]) -> list[float]:
    """Subtract from each reward that of the greedy response, which comes last."""
    return [reward - rewards[-1] for reward in rewards]


BUILT_IN: dict[str, Callable[[Sequence[float]], list[float]]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "remax": remax,
    "none": lambda rewards: [0.0] * len(rewards),
    # The learner works these two out for each token. Until then, the reward stands in for them.
    "gae": list,
    "reinforce_pp": list,
}
