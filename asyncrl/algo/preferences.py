"""The preference losses compare a preferred response with a rejected one to the same prompt.

In their `Tokens`, a group is one pair, and the advantage is 1 or -1 for its two responses. Every
token carries its pair's loss, so the mean over responses is the mean over pairs.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from asyncrl.algo.streams import reference_logprobs
from asyncrl.algo.tokens import TokenLoss, Tokens, unclipped
from asyncrl.config.algo import Method


def dpo(tokens: Tokens, method: Method) -> TokenLoss:
    """DPO is the logistic loss of the two responses' log-ratios to the reference."""
    margin = method.preference_beta * _difference(tokens, _log_ratios(tokens))
    return _with_figures(-logsigmoid(margin), margin)


def ipo(tokens: Tokens, method: Method) -> TokenLoss:
    """IPO pulls the difference of those log-ratios to a fixed target, and no further."""
    margin = _difference(tokens, _log_ratios(tokens))
    return _with_figures((margin - 1 / (2 * method.preference_beta)).square(), margin)


def simpo(tokens: Tokens, method: Method) -> TokenLoss:
    """SimPO compares mean log-probabilities, and so needs no reference."""
    lengths = tokens.response_sum(torch.ones_like(tokens.logprobs))
    margin = method.preference_beta * _difference(tokens, tokens.logprobs / lengths)
    return _with_figures(-logsigmoid(margin - method.preference_margin), margin)


def _log_ratios(tokens: Tokens) -> Tensor:
    return tokens.logprobs - tokens.streams[reference_logprobs.STREAM.name]


def _difference(tokens: Tokens, values: Tensor) -> Tensor:
    """Give each token the sum over its pair's preferred response, less that over the other."""
    signed = tokens.advantages * values
    return torch.zeros_like(values).index_add(0, tokens.groups, signed)[tokens.groups]


def _with_figures(loss: Tensor, margin: Tensor) -> TokenLoss:
    figures = {"preference/accuracy": margin > 0, "preference/margin": margin.detach()}
    return unclipped(loss)._replace(by_response=figures)
