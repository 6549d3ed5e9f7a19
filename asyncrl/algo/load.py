"""This module loads the advantage and the loss that the settings name, built in or a user's."""

import math
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncrl.algo import advantages
from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.config.algo import LOSSES, Method
from asyncrl.errors import ConfigError, RunError
from asyncrl.models.architecture import Architecture
from asyncrl.tasks.user_code import import_name

if TYPE_CHECKING:
    from asyncrl.algo.losses import Loss
    from asyncrl.algo.tokens import Tokens

Advantage = Callable[[list[float], list[int]], list[float]]  # takes rewards and lengths
MADE_UP_TOKENS = 3


def load_advantage(name: str) -> Advantage:
    if name in advantages.BUILT_IN:
        return lambda rewards, lengths: advantages.BUILT_IN[name](rewards)
    function = import_name("algo.advantage", name)

    def checked(rewards: list[float], lengths: list[int]) -> list[float]:
        values = _call("algo.advantage", lambda: list(map(float, function(rewards, lengths))))
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            raise RunError(
                f"algo.advantage must give a finite number for each of {rewards}, not {values}."
            )
        return values

    return checked


def load_loss(name: str) -> "Loss":
    import torch  # imported late, because the queue runs without torch

    from asyncrl.algo import losses
    from asyncrl.algo.tokens import Tokens

    if name in losses.BUILT_IN:
        return losses.BUILT_IN[name]
    function = import_name("algo.loss", name)

    def checked(tokens: Tokens, method: Method) -> losses.TokenLoss:
        if not len(tokens.logprobs):  # a micro-batch that only keeps the ranks in step
            return losses.unclipped(tokens.logprobs)
        loss = _call("algo.loss", lambda: function(tokens))
        if not torch.is_tensor(loss) or loss.shape != tokens.logprobs.shape:
            raise RunError("algo.loss must give a tensor with an entry for each token.")
        if not loss.requires_grad:
            raise RunError("algo.loss must depend on tokens.logprobs or tokens.entropy.")
        return losses.unclipped(loss)

    return checked


def check_algo(config: Config, model: Architecture) -> None:
    """Try a user's own functions on made-up numbers, with the streams that the settings want."""
    method, group_size = config.algo.method, config.batch.samples_per_prompt
    streams = {
        stream.name: stream.blank(MADE_UP_TOKENS, stream.shape_for(model))
        for stream in needs_of(config).streams
    }
    try:
        load_advantage(method.advantage)(
            [float(n % 2) for n in range(group_size)], [2] * group_size
        )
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


def _call(setting: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception:
        raise RunError(f"{setting} failed:\n{traceback.format_exc().strip()}") from None
