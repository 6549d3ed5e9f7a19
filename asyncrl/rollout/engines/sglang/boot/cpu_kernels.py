"""These torch functions stand in for kernels of Qwen3.5 and Qwen3-Next that have no CPU build.

SGLang passes most arguments by name, so the names are its own. Requests lie end to end in a batch,
and each has a slot in the pools of convolution states and of recurrent states.
"""

import sys
import types
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def install() -> None:
    """Put the stand-ins where SGLang looks for its kernels. This imports nothing of SGLang."""
    vars(torch.ops.sgl_kernel).update(
        fused_qkvzba_split_reshape_cat_contiguous_cpu=split_projections,
        fused_gdn_gating_cpu=decays_and_rates,
        fused_sigmoid_gating_delta_rule_update_cpu=decode_delta_rule,
        fused_qk_gemma_rmsnorm_cpu=norm_heads,
        fused_qk_gemma_rmsnorm_with_gate_cpu=norm_gated_heads,
        fused_sigmoid_mul_cpu=apply_gate,
    )
    module = sys.modules["sgl_kernel.mamba"] = types.ModuleType("sgl_kernel.mamba")
    vars(module).update(
        causal_conv1d_fn_cpu=prefill_convolution,
        causal_conv1d_update_cpu=decode_convolution,
        chunk_gated_delta_rule_cpu=prefill_delta_rule,
    )


def split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    """Return the convolution's input, the output gate, and the inputs of the rate and the decay."""
    edge = qkvz.shape[1] - value_heads * value_size
    gate = qkvz[:, edge:].unflatten(1, (value_heads, value_size))
    return qkvz[:, :edge], gate, ba[:, :value_heads], ba[:, value_heads:]


def prefill_convolution(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: object,
) -> Tensor:
    """Convolve `inputs`, which has a row for each channel and a column for each token."""
    conv_states[cache_indices[~has_initial_state]] = 0
    outputs = [
        _convolve(inputs[None, :, tokens], conv_states, slot, weight, bias)[0]
        for slot, tokens in _requests(cache_indices, query_start_loc)
    ]
    return torch.cat(outputs, 1)


def decode_convolution(
    inputs: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    conv_state_indices: Tensor,
) -> Tensor:
    """Convolve one token of each request."""
    return _convolve(inputs[..., None], states, conv_state_indices, weight, bias)[..., 0]


def decays_and_rates(log_speed: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """Return the logarithm of each token's decay, and the rate at which it is written."""
    log_decay = -log_speed.float().exp() * functional.softplus(a.float() + bias)
    return log_decay[None], b.float().sigmoid()[None]


def prefill_delta_rule(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: object,
) -> tuple[Tensor, None, None]:
    """Run the gated delta rule along each request. SGLang has cleared the slots of new requests."""
    outputs = [
        _delta_rule(initial_state, slot, *(x[:, tokens] for x in (q, k, v, g, beta)))
        for slot, tokens in _requests(initial_state_indices, cu_seqlens)
    ]
    return torch.cat(outputs, 1), None, None


def decode_delta_rule(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    **others: Tensor,
) -> Tensor:
    """Run the gated delta rule for one token of each request."""
    gates = decays_and_rates(*(others[name] for name in ("A_log", "a", "b", "dt_bias")))
    by_request = (x.transpose(0, 1) for x in (q, k, v, *gates))
    return _delta_rule(initial_state_source, initial_state_indices, *by_request).transpose(0, 1)


def norm_heads(
    queries: Tensor, keys: Tensor, query_norm: Tensor, key_norm: Tensor, eps: float, size: int
) -> tuple[Tensor, ...]:
    """Normalise each head of the queries and the keys. A norm's weight is an offset from 1."""
    return tuple(
        functional.rms_norm(x.reshape(-1, size).float(), [size], 1 + norm.float(), eps).to(x.dtype)
        for x, norm in [(queries, query_norm), (keys, key_norm)]
    )


def norm_gated_heads(
    queries_and_gates: Tensor,
    keys: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    eps: float,
    size: int,
    heads: int,
) -> tuple[Tensor, ...]:
    """Normalise the heads, and also return the gate that follows each head's query."""
    pairs = queries_and_gates.reshape(-1, 2, size)
    return *norm_heads(pairs[:, 0], keys, query_norm, key_norm, eps, size), pairs[:, 1].contiguous()


def norm_and_gate(
    outputs: Tensor, gates: Tensor, weight: Tensor, *_: object, eps: float, **__: object
) -> Tensor:
    return functional.rms_norm(outputs, weight.shape, weight, eps) * functional.silu(gates)


def apply_gate(outputs: Tensor, gates: Tensor) -> None:
    outputs *= gates.sigmoid().reshape(outputs.shape)


def add_shared_expert(inputs: Tensor, gate_weight: Tensor, shared: Tensor, routed: Tensor) -> None:
    routed += shared * functional.linear(inputs, gate_weight[None]).sigmoid()


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Yield each request's slot, as a batch of one, and the place of its tokens."""
    for slot, (start, end) in zip(slots.split(1), pairwise(starts.tolist()), strict=True):
        yield slot, slice(start, end)


def _convolve(
    inputs: Tensor, pool: Tensor, slots: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The axes of `inputs` are request, channel and token. A slot holds the latest inputs."""
    history = torch.cat([pool[slots].to(inputs.dtype), inputs], 2)
    pool[slots] = history[..., -pool.shape[2] :].to(pool.dtype)
    return functional.silu(functional.conv1d(history, weight[:, None], bias, groups=len(weight)))


def _delta_rule(
    pool: Tensor, slots: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor
) -> Tensor:
    """The first axes are request, token and head. A head's state maps a key to a value."""
    group = v.shape[2] // k.shape[2]
    queries, keys = (_unit(x.float()).repeat_interleave(group, 2) for x in (q, k))
    state, outputs = pool[slots].float(), []
    for query, key, value, decay, strength in zip(
        *(x.unbind(1) for x in (queries, keys, v, log_decay.exp(), rate)), strict=True
    ):
        state *= decay[..., None, None]
        missing = value - torch.linalg.vecdot(state, key[..., None, :])
        state.addcmul_((strength[..., None] * missing)[..., None], key[..., None, :])
        outputs.append(torch.linalg.vecdot(state, query[..., None, :]))
    pool[slots] = state.to(pool.dtype)
    return (torch.stack(outputs, 1) * q.shape[3] ** -0.5).to(v.dtype)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()
