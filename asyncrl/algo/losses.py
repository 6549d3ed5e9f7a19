"""The built-in losses give each token's loss, before its importance weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from asyncrl.algo import preferences
from asyncrl.algo.tokens import TokenLoss, Tokens, ratio_of, unclipped
from asyncrl.config.algo import Method

Loss = Callable[[Tokens, Method], TokenLoss]


def pg(tokens: Tokens, method: Method) -> TokenLoss:
    """The plain policy gradient clips nothing."""
    return unclipped(-tokens.advantages * tokens.logprobs)


def ppo(tokens: Tokens, method: Method) -> TokenLoss:
    """PPO clips each token's ratio to the proximal policy."""
    return _clip(tokens.ratio, tokens.advantages, method)


def gspo(tokens: Tokens, method: Method) -> TokenLoss:
    """GSPO is PPO on the response's geometric mean ratio, with each token's own gradient."""
    constant = tokens.logprobs.detach()
    mean_ratio = ratio_of(tokens.response_mean(constant - tokens.proximal_logprobs))
    return _clip(mean_ratio * (tokens.logprobs - constant).exp(), tokens.advantages, method)


def cispo(tokens: Tokens, method: Method) -> TokenLoss:
    """CISPO clips the weight, so that a clipped token still has a gradient."""
    ratio = tokens.ratio.detach()
    weight = ratio.clamp(1 - method.clip_low, 1 + method.clip_high)
    return TokenLoss(-weight * tokens.advantages * tokens.logprobs, weight != ratio)


def dppo(tokens: Tokens, method: Method) -> TokenLoss:
    """DPPO stops a token whose probability, not ratio, has moved too far the way it is pushed."""
    moved = tokens.logprobs.detach().exp() - tokens.proximal_logprobs.exp()
    clipped = torch.where(tokens.advantages > 0, moved > method.clip_high, moved < -method.clip_low)
    weight = tokens.ratio.detach() * ~clipped
    return TokenLoss(-weight * tokens.advantages * tokens.logprobs, clipped)


def _clip(ratio: Tensor, advantages: Tensor, method: Method) -> TokenLoss:
    """Apply PPO's pessimistic bound, as the limits that it puts on the ratio for each sign."""
    if_good = ratio.clamp(max=1 + method.clip_high)
    if_bad = ratio.clamp(1 - method.clip_low, method.dual_clip or None)
    limited = torch.where(advantages > 0, if_good, if_bad)
    return TokenLoss(-advantages * limited, (limited != ratio) & (advantages != 0))


BUILT_IN: dict[str, Loss] = {
    "pg": pg,
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "dppo": dppo,
    "dpo": preferences.dpo,
    "ipo": preferences.ipo,
    "simpo": preferences.simpo,
}
