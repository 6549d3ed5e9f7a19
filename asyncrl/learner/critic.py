"""The critic gives a round its advantages, and learns its returns, in one pass."""

import functools
import math
from collections import Counter

import torch
from torch import Tensor

from asyncrl.algo.returns import gae
from asyncrl.config import Config
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.setup import counts_for_its_copy, sum_over_ranks
from asyncrl.learner.token_advantages import TokenRewards
from asyncrl.learner.trained_model import TrainedModel


class Critic:
    """The critic's loss is half the squared error of its values, as a mean over the step's tokens.

    The values are those of the weights that are being updated, so clipping them would do nothing.
    """

    def __init__(self, model: TrainedModel, config: Config) -> None:
        self.model, self._config = model, config
        self._sums: Counter[str] = Counter()

    @property
    def is_warming_up(self) -> bool:
        return self.model.updates < self._config.critic.warmup_steps

    def learn(
        self, batches: list[MicroBatch], rewards: list[TokenRewards], loss_scale: float
    ) -> list[Tensor]:
        """Add the round's gradient. The last stage has the rewards, and returns the advantages."""
        ends = [
            functools.partial(self._end_with_loss, each, loss_scale)
            for each in rewards or [None] * len(batches)  # type: ignore[list-item]
        ]
        return self.model.run(batches, ends, forward_only=False)

    def clear(self) -> None:
        self.model.clear_gradients()
        self._sums.clear()

    def metrics(self) -> dict[str, float]:
        """Return the open step's figures. All ranks call this."""
        sums = sum_over_ranks(self._sums)
        if not sums["tokens"]:
            return {}
        mean = {name: total / sums["tokens"] for name, total in sums.items()}
        spread = mean["squared returns"] - mean["returns"] ** 2
        unexplained = mean["squared errors"] - (mean["returns"] - mean["values"]) ** 2
        return {
            "critic/loss": mean["squared errors"] / 2,
            "critic/value": mean["values"],
            "critic/return": mean["returns"],
            "critic/explained_variance": 1 - unexplained / spread if spread > 1e-9 else math.nan,
        }

    def _end_with_loss(
        self, earned: TokenRewards, loss_scale: float, scores: Tensor
    ) -> tuple[Tensor, int, Tensor]:
        (values,), algo = scores, self._config.algo
        fixed = values.detach()
        advantages = gae(earned.rewards, fixed, earned.is_last, algo.gamma, algo.gae_lambda)
        returns = advantages + fixed
        if counts_for_its_copy():
            figures = {"values": fixed.double(), "returns": returns.double()}
            figures["squared errors"] = advantages.double().square()
            figures["squared returns"] = figures["returns"].square()
            totals = torch.stack([x.sum() for x in figures.values()]).tolist()  # one wait
            self._sums.update(dict(zip(figures, totals, strict=True)), tokens=len(values))
        return (values - returns).square().sum() / 2 * loss_scale, len(values), advantages
