"""Each of the learner's fast paths has a trial here, which runs it or its plain equivalent."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl, weighted_bias_swiglu_impl
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from asyncrl.config import Config
from asyncrl.learner.logprobs import Head, Targets, token_scores
from asyncrl.learner.options import FUSION_OPTIONS, rotary_size_of
from asyncrl.models.architecture import GENERAL, Architecture, layers_of
from asyncrl.models.fast_paths import (
    attention_trial,
    random_tensors,
    small_pack,
    try_fast_paths,
    with_gradients,
)

TOKENS, WIDTH = 24, 64


def try_fusions(config: Config, model: Architecture) -> dict[str, str | None]:
    """Call `try_fast_paths` on all ranks. A path that fails on one rank is off on all."""
    settings, dtype = config.learner, getattr(torch, config.learner.dtype)
    trials: dict[str, Callable[..., list[Tensor]]] = {"head": _head, "swiglu": _swiglu}
    if model.family == GENERAL:
        del trials["swiglu"]
    if dtype != torch.float32:
        trials["attention"] = attention_trial
    if settings.kernels == "transformer_engine":
        trials |= {"rope": _rope, "weight_gradient": _weight_gradient}
        if model.experts:
            trials["moe_permutation"] = _moe_permutation
    wanted = {
        name: functools.partial(trial, model, dtype)
        for name, trial in trials.items()
        if settings.megatron_args.get(FUSION_OPTIONS.get(name, ""), True)
    }
    problems = try_fast_paths(config, {**wanted})
    if problems:
        by_rank = [problems] * dist.get_world_size()
        dist.all_gather_object(by_rank, problems)
        problems = {name: next((x[name] for x in by_rank if x[name]), None) for name in problems}
    if problems.get("swiglu"):
        # That path is torch.compile's, which Megatron also uses for a few smaller functions.
        torch.compiler.set_stance("force_eager")
    return problems


def _head(model: Architecture, dtype: torch.dtype, fused: bool) -> list[Tensor]:
    # The vocabulary spans several of the kernel's blocks.
    vocabulary, counts = 5000, np.array([3, 1, 1, 2])
    weight = (random_tensors(dtype, (vocabulary, WIDTH))[0] / 4).requires_grad_()
    main_grad = vars(weight)["main_grad"] = torch.full_like(weight, 0.01, dtype=torch.float32)
    tokens = np.array([0, 4999, 4999, 4096, 17, 4095, 3])
    targets = Targets.of(tokens, counts, weight.device)
    head = Head(weight, vocabulary, temperature=0.9, is_fused=fused)
    scores, hidden_grad = with_gradients(
        lambda hidden: token_scores(hidden, head, targets), dtype, (len(counts), WIDTH)
    )
    return [*scores, hidden_grad, main_grad.to(dtype)]


def _swiglu(model: Architecture, dtype: torch.dtype, fused: bool) -> list[Tensor]:
    def activate(both: Tensor, weights: Tensor | None = None) -> Tensor:
        if fused and weights is not None:
            return weighted_bias_swiglu_impl(both, None, weights)
        if fused:
            return bias_swiglu_impl(both, None)
        gate, up = both.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up * (1 if weights is None else weights)

    results = []
    for has_router in sorted({bool(layer.router) for layer in layers_of(model)}):
        router_weights = [(TOKENS, 1)] if has_router else []
        results += with_gradients(activate, dtype, (TOKENS, 2 * WIDTH), *router_weights)
    return results


def _rope(model: Architecture, dtype: torch.dtype, fused: bool) -> list[Tensor]:
    positions = torch.from_numpy(small_pack().positions).to("cuda", torch.float32)
    frequencies = random_tensors(torch.float32, (rotary_size_of(model) // 2,))[0]
    angles = torch.outer(positions, frequencies).repeat(1, 2)[:, None, None]
    options = SimpleNamespace(
        apply_rope_fusion=fused,
        rotary_interleaved=False,
        multi_latent_attention=False,
        mrope_section=None,
    )
    group = parallel_state.get_context_parallel_group()
    rotate = functools.partial(apply_rotary_pos_emb, freqs=angles, config=options, cp_group=group)
    return with_gradients(rotate, dtype, (len(positions), 1, model.kv_heads, model.head_size))


def _weight_gradient(model: Architecture, dtype: torch.dtype, fused: bool) -> list[Tensor]:
    """This trial makes two passes, because the second must add to the first."""
    from transformer_engine.pytorch import Linear

    linear = Linear(WIDTH, WIDTH, bias=False, params_dtype=dtype, fuse_wgrad_accumulation=fused)
    weight = linear.weight
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    for tokens in (TOKENS, 2 * TOKENS):
        hidden, gradient = random_tensors(dtype, (tokens, WIDTH), (tokens, WIDTH))
        linear(hidden).backward(gradient)
    return [(weight.main_grad if fused else weight.grad).to(dtype)]


def _moe_permutation(model: Architecture, dtype: torch.dtype, fused: bool) -> list[Tensor]:
    """Tokens go to their experts, are sorted as after an exchange, and come back."""
    scores = random_tensors(torch.float32, (TOKENS, model.experts))[0]
    best = scores.topk(model.experts_per_token).indices
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, best, True)
    count = TOKENS * model.experts_per_token
    sizes, order = torch.tensor([[5, count - 5], [1, 0]], device="cuda")
    by_place = random_tensors(dtype, (count, 1))[0]  # so that another order gives another result

    def there_and_back(tokens: Tensor, probabilities: Tensor) -> Tensor:
        rows, weights, places, *_ = moe_utils.permute(
            tokens, chosen, probabilities.float(), num_out_tokens=count, fused=fused
        )
        rows, weights = moe_utils.sort_chunks_by_idxs(rows, sizes, order, weights, fused=fused)
        rows = rows * weights[:, None].to(dtype) * by_place
        rows, _ = moe_utils.sort_chunks_by_idxs(rows, sizes.flip(0), order, fused=fused)
        return moe_utils.unpermute(rows, places, tokens.shape, routing_map=chosen, fused=fused)

    return with_gradients(there_and_back, dtype, (TOKENS, WIDTH), (TOKENS, model.experts))
