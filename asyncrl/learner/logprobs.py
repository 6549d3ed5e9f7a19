"""This module computes log-probabilities and entropies, one chunk of logits at a time.

The host knows which targets belong to which chunk, so no chunk has to wait for the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Targets:
    """Targets are tokens to score, sorted by the row that predicts them. Some share a row."""

    tokens: Tensor
    rows: Tensor
    row_starts: Tensor  # where each row's targets start, and where the last row's end
    row_starts_on_host: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, counts: np.ndarray, device: torch.device) -> Self:
        """`counts` says how many of the tokens each row predicts."""
        rows, starts = np.repeat(np.arange(len(counts)), counts), np.append(0, counts.cumsum())
        on_device = [torch.from_numpy(x).to(device, torch.long) for x in (tokens, rows, starts)]
        return cls(on_device[0], on_device[1], on_device[2], starts)

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Yield the rows of each chunk, and its targets."""
        starts = self.row_starts_on_host
        for first in range(0, len(starts) - 1, CHUNK_ROWS):
            end = min(first + CHUNK_ROWS, len(starts) - 1)
            yield slice(first, end), slice(int(starts[first]), int(starts[end]))


@dataclass(frozen=True)
class Head:
    """A head is this rank's shard of the output matrix, which is split by vocabulary."""

    parameter: Any  # its gradient goes straight into `main_grad`, which saves a second such tensor
    vocab_size: int  # the whole model's vocabulary size, without the padding
    temperature: float
    is_fused: bool = False
    group: Any = None  # the ranks that share the vocabulary

    @property
    def first_token(self) -> int:
        return self.group.rank() * len(self.parameter) if self.group else 0

    @property
    def weight(self) -> Tensor:
        return self.parameter.detach()[: self.vocab_size - self.first_token]

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute logits in float32, since 16 bits would move a log-probability by up to 0.06."""
        if hidden.is_cuda and hidden.dtype != torch.float32:
            logits = torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        else:
            logits = hidden.float() @ self.weight.float().T
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def add_gradient(self, logits_grad: Tensor, hidden: Tensor) -> None:
        """Add one chunk's part to the output matrix's gradient, unless that matrix is frozen."""
        if not self.parameter.requires_grad:
            return
        main_grad = self.parameter.main_grad[: len(self.weight)]
        if hidden.dtype == main_grad.dtype:
            main_grad.addmm_(logits_grad.T, hidden)
        elif self.is_fused:
            torch.addmm(main_grad, logits_grad.T, hidden, out_dtype=main_grad.dtype, out=main_grad)
        else:
            main_grad.add_(logits_grad.T @ hidden)


def token_scores(hidden: Tensor, head: Head, targets: Targets) -> Tensor:
    """Return [2, targets]: each target's log-probability, and the entropy of its row."""
    return _TokenScores.apply(hidden, head, targets)


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, targets: Targets) -> Tensor:
        rows, wanted = targets.rows, targets.tokens - head.first_token
        columns = wanted.clamp(0, len(head.weight) - 1)
        in_shard = columns == wanted
        moments = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        picked = hidden.new_zeros(len(rows), dtype=torch.float32)
        logits = None
        for chunk, here in targets.chunks():
            logits = head.logits(hidden[chunk])
            moments[:, chunk] = _kernels().moments(logits) if head.is_fused else _moments(logits)
            picked[here] = logits[rows[here] - chunk.start, columns[here]]
        picked = picked.where(in_shard, 0.0)
        normalizers, mean_logits = moments
        if head.group and head.group.size() > 1 and len(rows):
            shards = [torch.empty_like(moments) for _ in range(head.group.size())]
            dist.all_gather(shards, moments, group=head.group)
            normalizers, mean_logits = torch.stack(shards, dim=1)
            mean_logits = (normalizers.softmax(dim=0) * mean_logits).sum(dim=0)
            normalizers = normalizers.logsumexp(dim=0)
            dist.all_reduce(picked, group=head.group)
        entropies = normalizers - mean_logits
        ctx.save_for_backward(hidden, columns, in_shard, normalizers, entropies)
        ctx.head, ctx.targets, ctx.last_logits = head, targets, logits
        return torch.stack([picked - normalizers[rows], entropies[rows]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, columns, in_shard, normalizers, entropies = ctx.saved_tensors
        head, targets = ctx.head, ctx.targets
        both = gradients[0] / head.temperature
        row_grads = both.new_zeros(2, len(hidden)).index_add_(1, targets.rows, both)
        by_row = torch.stack([normalizers, entropies, *row_grads], dim=1)
        by_target = both[0].where(in_shard, 0.0).contiguous()
        skips_entropy = not head.is_fused and not row_grads[1].any()
        hidden_grad = torch.empty_like(hidden)
        for chunk, here in reversed(list(targets.chunks())):
            logits, ctx.last_logits = ctx.last_logits, None  # the last chunk's logits were kept
            if logits is None:
                logits = head.logits(hidden[chunk])
            if head.is_fused:
                starts = targets.row_starts[chunk.start :]
                grad = _kernels().logits_gradient(
                    logits, by_row[chunk], starts, columns, by_target, hidden.dtype
                )
            else:
                grad = _softmax_gradient(logits, by_row[chunk], skips_entropy)
                places = (targets.rows[here] - chunk.start, columns[here])
                grad = grad.index_put_(places, by_target[here], accumulate=True).to(hidden.dtype)
            hidden_grad[chunk] = grad @ head.weight
            head.add_gradient(grad, hidden[chunk])
        return hidden_grad, None, None


def _moments(logits: Tensor) -> Tensor:
    """Return each row's log of the sum of exponentials, and its expected logit."""
    largest = logits.amax(dim=1)
    weights = (logits - largest[:, None]).exp_()
    total = weights.sum(dim=1)
    return torch.stack([largest + total.log(), weights.mul_(logits).sum(dim=1) / total])


def _softmax_gradient(logits: Tensor, by_row: Tensor, skips_entropy: bool) -> Tensor:
    """By a logit, log p gives one-hot - p, and the entropy H gives -p (log p + H).

    This overwrites the logits, and leaves the one-hot part to the caller.
    """
    normalizers, entropies, logprob_grad, entropy_grad = by_row.split(1, dim=1)
    logprobs, factor = logits.sub_(normalizers), -logprob_grad
    if not skips_entropy:
        factor = (logprobs + entropies).mul_(-entropy_grad).add_(factor)
    return logprobs.exp_().mul_(factor)


def _kernels() -> Any:
    from asyncrl.learner import head_kernels  # imported late, because a CPU torch has no Triton

    return head_kernels
