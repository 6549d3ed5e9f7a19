"""The learner works out the advantages that need a pass of the reference, or the whole step.

Each list has an entry for each micro-batch of a round. Only the last stage has any entries.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.algo import advantages as group_advantages
from asyncrl.algo.returns import discounted_sums
from asyncrl.algo.streams import token_rewards
from asyncrl.config.algo import GROUP_ADVANTAGES, AlgoSettings
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.setup import from_all_ranks, sum_over_ranks
from asyncrl.learner.shares import RoundShare

VARIANCE_FLOOR = 1e-8


class TokenRewards(NamedTuple):
    """These tensors have an entry for each of a micro-batch's tokens in the loss."""

    rewards: Tensor
    is_last: Tensor  # The token ends its sequence.


def penalties_of(batches: list[MicroBatch], reference: list[Tensor], coef: float) -> list[Tensor]:
    """Return the KL penalty of each token: a multiple of the sampler's log-ratio."""
    if not coef:
        return [torch.zeros_like(batch.sampler_logprobs) for batch in batches]
    pairs = zip(batches, reference, strict=True)
    return [coef * (batch.sampler_logprobs - scores[0]) for batch, scores in pairs]


def rewards_of(batch: MicroBatch, penalties: Tensor) -> TokenRewards:
    """Place each sequence's reward on its tokens, and take the penalties off."""
    rewards = [np.empty(0, np.float32), *map(token_rewards.on_loss_tokens, batch.responses)]
    placed = torch.from_numpy(np.concatenate(rewards, dtype=np.float32)).to(penalties.device)
    return TokenRewards(placed - penalties, _ends_of(batch))


def without_critic(
    share: RoundShare, batches: list[MicroBatch], penalties: list[Tensor], algo: AlgoSettings
) -> list[Tensor]:
    """Return the advantages of any estimator but GAE. All ranks call this."""
    name, pairs = algo.method.advantage, list(zip(batches, penalties, strict=True))
    if name == "reinforce_pp":
        return [discounted_sums(*rewards_of(*pair), algo.gamma) for pair in pairs]
    if not algo.kl_reward_coef:
        return [batch.advantages for batch in batches]
    if name in GROUP_ADVANTAGES:
        return _within_groups(share, batches, penalties, name)
    return [x.advantages - discounted_sums(own, _ends_of(x), 1.0) for x, own in pairs]


def whiten(advantages: list[Tensor]) -> list[Tensor]:
    """Give a step's advantages, on all ranks together, the mean 0 and the variance 1.

    Ranks that share a micro-batch each count it, which leaves both figures as they are.
    """
    own = torch.cat(advantages).double() if advantages else torch.zeros(0)
    sums = sum_over_ranks(
        {"count": len(own), "total": float(own.sum()), "squares": float(own.square().sum())}
    )
    mean = sums["total"] / max(sums["count"], 1)
    variance = max(sums["squares"] / max(sums["count"], 1) - mean * mean, 0.0)
    return [(each - mean) / math.sqrt(variance + VARIANCE_FLOOR) for each in advantages]


def _within_groups(
    share: RoundShare, batches: list[MicroBatch], penalties: list[Tensor], estimator: str
) -> list[Tensor]:
    """Compare each group's rewards again, less the penalties. A group may lie on several ranks."""
    packs = share.packs if batches else []
    own: dict[tuple[int, int | None], float] = {}  # by group and response
    for sequences, penalty in zip(packs, penalties, strict=True):
        pieces = penalty.cpu().split([x.response.trained for x in sequences])
        for sequence, piece in zip(sequences, pieces, strict=True):
            key = sequence.group, sequence.episode
            own[key] = own.get(key, sequence.response.reward or 0.0) - float(piece.sum())
    by_group: dict[int, dict[int | None, float]] = defaultdict(dict)
    for theirs in from_all_ranks(own):
        for (group, response), reward in theirs.items():
            by_group[group][response] = reward
    found: dict[int | None, float] = {}
    for rewards in by_group.values():
        values = list(rewards.values())
        if all(map(math.isfinite, values)):  # Otherwise they go on as they are, and skip the step.
            values = group_advantages.BUILT_IN[estimator](values)
        found |= zip(rewards, values, strict=True)
    return [
        batch.advantages.new_tensor(
            np.repeat(
                [found[x.episode] for x in pack], np.array([x.response.trained for x in pack], int)
            )
        )
        for pack, batch in zip(packs, batches, strict=True)
    ]


def _ends_of(batch: MicroBatch) -> Tensor:
    is_last = np.zeros(len(batch.versions), bool)
    is_last[np.cumsum([x.trained for x in batch.responses], dtype=int) - 1] = True
    return torch.from_numpy(is_last).to(batch.versions.device)
