"""This stream holds the parts of a response's reward that were given for a turn or a token.

The stream may be missing. Whatever it leaves of the response's reward belongs to the last token.
"""

import numpy as np

from asyncrl.algo.streams import FromScoring, Stream
from asyncrl.config.algo import RETURN_ADVANTAGES
from asyncrl.trajectory import Trajectory

STREAM = Stream(
    name="token_rewards",
    dtype="float32",
    source=FromScoring(),
    is_wanted=lambda config: (
        config.algo.method.advantage in RETURN_ADVANTAGES or ".py:" in config.algo.method.advantage
    ),
)


def on_loss_tokens(sequence: Trajectory) -> np.ndarray:
    """Return the reward of each of a sequence's tokens in the loss, with the rest on the last."""
    rewards = placed_on_loss_tokens(sequence)
    rewards[-1:] += (sequence.reward or 0.0) - STREAM.numbers_of(sequence).sum(dtype=float)
    return rewards


def placed_on_loss_tokens(sequence: Trajectory) -> np.ndarray:
    """A reward that was placed on an observation goes to the sampled token before it."""
    return np.add.reduceat(
        STREAM.numbers_of(sequence).astype(float), np.flatnonzero(sequence.loss_mask)
    )
