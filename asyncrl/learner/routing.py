"""This module chooses and weighs a token's experts wherever Megatron's router would not do.

With `learner.replay_routing`, a token goes to the experts that the sampler chose for it.
Rounding differs between sampler and learner, and now and then that tips a choice between two
experts, which moves a log-probability far more than the rounding did. The chosen experts are still
weighted by the learner's router.
"""

import functools
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from asyncrl.algo.streams.routes import STREAM as ROUTES
from asyncrl.models.family import Layer

TINY = 1e-20  # keeps sigmoids that have all rounded to 0 from giving NaN


def take_over_routing(layer: Any, replays: bool) -> None:
    """Make a layer's router follow each micro-batch's routes, or choose as transformers does."""
    kind = layer.config.described.router
    if kind and replays:
        # This is a hook, so that a layer that is recomputed for the backward pass is told again.
        layer.register_forward_pre_hook(_tell_router, with_kwargs=True)
    elif kind == "biased_sigmoid":
        # Megatron does not always score a group by two experts, nor scale a lone weight to 1.
        layer.mlp.router.routing = functools.partial(_route, layer.mlp.router, None)


def _tell_router(layer: Any, _: Any, arguments: dict[str, Any]) -> None:
    batch = arguments["packed_seq_params"].batch
    routes = batch.input_streams[ROUTES.name][:, layer.layer_number - 1 - batch.first_layer]
    if layer.config.sequence_parallel:
        group = parallel_state.get_tensor_model_parallel_group()
        routes = routes.chunk(group.size())[group.rank()]
    layer.mlp.router.routing = functools.partial(_route, layer.mlp.router, routes.long())


def _route(router: Any, routes: Tensor | None, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Return what Megatron's router does: [token, expert] weights, and which were chosen."""
    config, layer = router.config, router.config.described
    logits = logits.view(-1, config.num_moe_experts)
    merits = logits.detach()
    if layer.router == "biased_sigmoid":
        merits = _in_best_groups(merits.sigmoid() + router.expert_bias, layer)
    chosen = merits.topk(config.moe_router_topk, dim=1).indices
    if routes is not None:
        chosen = torch.where(routes < 0, chosen, routes)
    is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True)
    return torch.zeros_like(logits).scatter(1, chosen, _weights(logits, chosen, layer)), is_chosen


def _in_best_groups(merits: Tensor, layer: Layer) -> Tensor:
    """Rule out the experts of all groups but those whose two best experts have most merit."""
    if layer.chosen_groups == layer.expert_groups:
        return merits
    by_group = merits.unflatten(1, (layer.expert_groups, -1))
    totals = by_group.topk(2, dim=2).values.sum(dim=2)
    best = totals.topk(layer.chosen_groups, dim=1).indices
    is_out = torch.ones_like(totals, dtype=torch.bool).scatter(1, best, False)
    return by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)


def _weights(logits: Tensor, chosen: Tensor, layer: Layer) -> Tensor:
    if layer.router == "softmax":
        return logits.softmax(dim=1).gather(1, chosen)
    if layer.router == "normalized_softmax":
        return logits.gather(1, chosen).softmax(dim=1)
    scores = logits.gather(1, chosen).sigmoid()
    return scores / (scores.sum(dim=1, keepdim=True) + TINY) * layer.router_gain
