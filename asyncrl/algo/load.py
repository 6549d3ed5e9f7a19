"""This module loads the advantage and the loss that the settings name, built in or a user's."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from asyncrl.algo import advantages
from asyncrl.algo.needs import needs_of
from asyncrl.algo.own_advantage import OwnAdvantage
from asyncrl.algo.pairs import sides_of
from asyncrl.config import Config
from asyncrl.config.algo import LOSSES, Method
from asyncrl.errors import ConfigError, RunError
from asyncrl.models.architecture import Architecture
from asyncrl.tasks.user_code import call_setting, import_name
from asyncrl.trajectory import Trajectory

if TYPE_CHECKING:
    from asyncrl.algo.losses import Loss
    from asyncrl.algo.tokens import Tokens

# It gives each of a group's responses a number, or an array with a number for each sampled token.
Advantage = Callable[[Sequence[Trajectory]], Sequence[float | np.ndarray]]
MADE_UP_TOKENS = 3


def load_advantage(name: str) -> Advantage:
    if name == "pairs":
        return sides_of
    if name in advantages.BUILT_IN:
        return lambda responses: advantages.BUILT_IN[name]([x.reward or 0.0 for x in responses])
    return OwnAdvantage(name)


def load_loss(name: str) -> "Loss":
    import torch  # imported late, because the queue runs without torch

    from asyncrl.algo import losses
    from asyncrl.algo.tokens import TokenLoss, Tokens, unclipped

    if name in losses.BUILT_IN:
        return losses.BUILT_IN[name]
    function = import_name("algo.loss", name)

    def checked(tokens: Tokens, method: Method) -> TokenLoss:
        if not len(tokens.logprobs):  # a micro-batch that only keeps the ranks in step
            return unclipped(tokens.logprobs)
        loss = call_setting("algo.loss", lambda: function(tokens))
        if not torch.is_tensor(loss) or loss.shape != tokens.logprobs.shape:
            raise RunError("algo.loss must give a tensor with an entry for each token.")
        if not loss.requires_grad:
            raise RunError("algo.loss must depend on tokens.logprobs or tokens.entropy.")
        return unclipped(loss)

    return checked


def check_algo(config: Config, model: Architecture) -> None:
    """Try a user's own functions on made-up numbers, with the streams that the settings want."""
    method, group_size = config.algo.method, config.sampled_per_prompt
    streams = {
        stream.name: stream.blank(MADE_UP_TOKENS, stream.shape_for(model))
        for stream in needs_of(config).streams
    }
    responses = [Trajectory(reward=float(n % 2)) for n in range(group_size)]
    for response in responses:
        response.extend([0, 1], [-1.0, -2.0], version=0)
    try:
        load_advantage(method.advantage)(responses)
        if method.loss not in LOSSES:
            load_loss(method.loss)(_made_up_tokens(streams), method)
    except RunError as error:
        raise ConfigError(str(error)) from None


def _made_up_tokens(streams: dict[str, np.ndarray]) -> "Tokens":
    import torch

    from asyncrl.algo.tokens import Tokens

    ids = torch.arange(MADE_UP_TOKENS)
    logprobs, responses = (-1.0 - ids).requires_grad_(), ids // 2
    older = logprobs.detach() - 0.1
    return Tokens(
        logprobs=logprobs,
        entropy=-logprobs,
        sampler_logprobs=older,
        proximal_logprobs=older,
        advantages=responses - 0.5,
        lags=responses,
        responses=responses,
        groups=torch.zeros_like(ids),
        ids=ids,
        streams={name: torch.from_numpy(values) for name, values in streams.items()},
    )
