"""The operators that torch has only for CUDA, written in torch, with the real ones' demands."""

import functools
import os

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.emulated_gpu import BROKEN
from tests.emulated_gpu.memory import HOST, attention_calls, side_of, tensors_in

aten = torch.ops.aten


def flash_forward(query, key, value, query_starts, key_starts, *options, **named):
    most_queries, most_keys, _, is_causal, _ = options
    if os.environ.get(BROKEN) == "absent":
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    assert query.dtype == key.dtype == value.dtype and query.element_size() == 2
    assert query.shape[2] % 8 == 0 and query.shape[1] % key.shape[1] == 0
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    used = named.get("seqused_k")
    assert all(x.dtype == torch.int32 for x in tensors_in(query_starts, key_starts, used))
    attention_calls["flash"] += 1
    output = torch.empty_like(query)
    for rows, keys in _sequences(query_starts, key_starts, used):
        assert rows.stop - rows.start <= most_queries and keys.stop - keys.start <= most_keys
        weights = _weights(query[rows], key[keys], is_causal, named.get("scale"))
        output[rows] = (weights @ _by_head(value[keys], query)).transpose(0, 1)
    return output, *(query.new_empty(0, dtype=torch.float32) for _ in range(4))


def flash_backward(gradient, query, key, value, _, __, query_starts, key_starts, *options, **named):
    scale = named.get("scale") or query.shape[2] ** -0.5
    results = [torch.zeros_like(tensor) for tensor in (query, key, value)]

    def by_key_head(tensor):
        return tensor.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for rows, keys in _sequences(query_starts, key_starts, None):
        weights = _weights(query[rows], key[keys], options[3], scale)
        incoming = _by_head(gradient[rows], query)
        by_weight = incoming @ _by_head(value[keys], query).mT
        by_score = weights * (by_weight - (weights * by_weight).sum(2, keepdim=True)) * scale
        results[0][rows] = (by_score @ _by_head(key[keys], query)).transpose(0, 1)
        results[1][keys] = by_key_head(by_score.mT @ _by_head(query[rows], query))
        results[2][keys] = by_key_head(weights.mT @ incoming)
    return tuple(results)


def _sequences(query_starts, key_starts, used):
    rows, keys = query_starts.tolist(), key_starts.tolist()
    ends = keys[1:] if used is None else (key_starts[:-1] + used).tolist()
    return zip(map(slice, rows, rows[1:]), map(slice, keys, ends), strict=True)


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _weights(query, key, is_causal, scale):
    scores = _by_head(query, query) @ _by_head(key, query).mT * (scale or query.shape[2] ** -0.5)
    # FlashAttention 2 aligns the last query with the last key, where version 1 aligned the first.
    shift = 0 if os.environ.get(BROKEN) == "misaligned" else len(key) - len(query)
    hidden = torch.ones(len(query), len(key), dtype=torch.bool).triu(shift + 1) & is_causal
    return scores.masked_fill(hidden, -torch.inf).softmax(dim=2)


def product(first, second, dtype):
    return (first.float() @ second.float()).to(dtype)


def add_product(total, first, second, dtype, out):
    assert total.dtype == out.dtype == dtype and first.dtype == second.dtype
    return out.copy_(total + product(first, second, dtype))


CUDA_ONLY = {
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten.histc.default: lambda values, *rest: values.float().histc(*rest).to(values.dtype),
    aten.mm.dtype: product,
    aten.addmm.dtype_out: add_product,
}


def adapt_triton(_):
    """Triton's interpreter works on the tensors' real memory."""
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    @functools.wraps(interpret)
    def launch(self, *args, **kwargs):
        if any(side_of(tensor) == HOST for tensor in tensors_in(args, kwargs)):
            raise ValueError("A Triton kernel cannot read a host tensor.")
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return interpret(self, *args, **kwargs)

    GridExecutor.__call__ = launch
