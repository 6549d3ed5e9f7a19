"""Log-probabilities of chosen tokens, with the logits of only a chunk of rows alive at a time."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

CHUNK_ROWS = 1024


def token_logprobs(
    hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float
) -> Tensor:
    """log softmax(hidden @ weight.T / temperature)[rows, tokens], in float32.

    `weight` is this rank's shard of the vocabulary. Its gradient goes straight into Megatron's
    `main_grad` buffer, which saves a second tensor of that size.
    """
    return _TokenLogprobs.apply(hidden, weight, rows, tokens, temperature)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, tokens: Tensor, temperature: float
    ) -> Tensor:
        group = parallel_state.get_tensor_model_parallel_group()
        columns = tokens - group.rank() * len(weight)
        normalizers = hidden.new_empty(len(hidden), dtype=torch.float32)
        picked = hidden.new_zeros(len(tokens), dtype=torch.float32)
        logits = None
        for chunk in _chunks(hidden):
            logits = _logits(hidden[chunk], weight, temperature)
            normalizers[chunk] = logits.logsumexp(dim=1)
            here = _targets_in(chunk, rows, columns, weight)
            picked[here] = logits[rows[here] - chunk.start, columns[here]]
        if group.size() > 1 and len(tokens):
            shards = [torch.empty_like(normalizers) for _ in range(group.size())]
            dist.all_gather(shards, normalizers, group=group)
            normalizers = torch.stack(shards).logsumexp(dim=0)
            dist.all_reduce(picked, group=group)
        ctx.save_for_backward(hidden, rows, columns, normalizers)
        ctx.weight, ctx.temperature, ctx.last_logits = weight, temperature, logits
        return picked - normalizers[rows]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, columns, normalizers = ctx.saved_tensors
        weight = ctx.weight
        target_grad = gradients[0] / ctx.temperature
        row_grad = torch.zeros_like(normalizers).index_add_(0, rows, target_grad)
        hidden_grad = torch.empty_like(hidden)
        for chunk in reversed(_chunks(hidden)):
            logits, ctx.last_logits = ctx.last_logits, None  # the last chunk's are still there
            if logits is None:
                logits = _logits(hidden[chunk], weight, ctx.temperature)
            # The derivative of a log-softmax is one-hot minus softmax.
            grad = logits.sub_(normalizers[chunk, None]).exp_().mul_(-row_grad[chunk, None])
            here = _targets_in(chunk, rows, columns, weight)
            places = (rows[here] - chunk.start, columns[here])
            grad = grad.index_put_(places, target_grad[here], accumulate=True).to(weight.dtype)
            hidden_grad[chunk] = grad @ weight
            if weight.dtype == weight.main_grad.dtype:
                weight.main_grad.addmm_(grad.T, hidden[chunk])
            else:
                weight.main_grad.add_(grad.T @ hidden[chunk])
        return hidden_grad, None, None, None, None


def _chunks(hidden: Tensor) -> list[slice]:
    return [slice(start, start + CHUNK_ROWS) for start in range(0, len(hidden), CHUNK_ROWS)]


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    return (hidden @ weight.T).float().div_(temperature)


def _targets_in(chunk: slice, rows: Tensor, columns: Tensor, weight: Tensor) -> Tensor:
    in_chunk = (rows >= chunk.start) & (rows < chunk.stop)
    in_shard = (columns >= 0) & (columns < len(weight))
    return (in_chunk & in_shard).nonzero()[:, 0]
