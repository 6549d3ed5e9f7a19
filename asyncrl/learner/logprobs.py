"""Log-probabilities and entropies, with the logits of only a chunk of rows alive at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Head:
    """This rank's shard of the vocabulary."""

    parameter: Any  # its gradient goes straight into `main_grad`, which saves a second such tensor
    vocab_size: int  # of the whole model, without the padding
    temperature: float

    @property
    def first_token(self) -> int:
        return parallel_state.get_tensor_model_parallel_rank() * len(self.parameter)

    @property
    def weight(self) -> Tensor:
        return self.parameter.detach()[: self.vocab_size - self.first_token]

    def logits(self, hidden: Tensor) -> Tensor:
        """Never rounded to 16 bits, which alone would move a log-probability by up to 0.06."""
        if hidden.is_cuda and hidden.dtype != torch.float32:
            return torch.mm(hidden, self.weight.T, out_dtype=torch.float32).div_(self.temperature)
        return (hidden.float() @ self.weight.float().T).div_(self.temperature)

    def add_gradient(self, logits_grad: Tensor, hidden: Tensor) -> None:
        if not self.parameter.requires_grad:
            return
        main_grad = self.parameter.main_grad[: len(self.weight)]
        if hidden.dtype == main_grad.dtype:
            main_grad.addmm_(logits_grad.T, hidden)
        else:
            main_grad.add_(logits_grad.T @ hidden)


def token_scores(hidden: Tensor, head: Head, rows: Tensor, tokens: Tensor) -> Tensor:
    """[2, tokens]: each token's log-probability, and the entropy of the row that predicts it."""
    return _TokenScores.apply(hidden, head, rows, tokens)


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, rows: Tensor, tokens: Tensor) -> Tensor:
        columns = tokens - head.first_token
        moments = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        picked = hidden.new_zeros(len(tokens), dtype=torch.float32)
        logits = None
        for chunk in _chunks(hidden):
            logits = head.logits(hidden[chunk])
            moments[:, chunk] = _moments(logits)
            here = _targets_in(chunk, rows, columns, head)
            picked[here] = logits[rows[here] - chunk.start, columns[here]]
        normalizers, mean_logits = moments
        group = parallel_state.get_tensor_model_parallel_group()
        if group.size() > 1 and len(tokens):
            shards = [torch.empty_like(moments) for _ in range(group.size())]
            dist.all_gather(shards, moments, group=group)
            normalizers, mean_logits = torch.stack(shards, dim=1)
            mean_logits = (normalizers.softmax(dim=0) * mean_logits).sum(dim=0)
            normalizers = normalizers.logsumexp(dim=0)
            dist.all_reduce(picked, group=group)
        entropies = normalizers - mean_logits
        ctx.save_for_backward(hidden, rows, columns, normalizers, entropies)
        ctx.head, ctx.last_logits = head, logits
        return torch.stack([picked - normalizers[rows], entropies[rows]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, columns, normalizers, entropies = ctx.saved_tensors
        head = ctx.head
        by_target = gradients[0] / head.temperature
        logprob_grad, entropy_grad = by_target.new_zeros(2, len(hidden)).index_add_(
            1, rows, by_target
        )
        trains_entropy = bool(entropy_grad.any())
        hidden_grad = torch.empty_like(hidden)
        for chunk in reversed(_chunks(hidden)):
            logits, ctx.last_logits = ctx.last_logits, None  # the last chunk's are still there
            if logits is None:
                logits = head.logits(hidden[chunk])
            # By a logit: log p gives one-hot - p, and the entropy H gives -p (log p + H).
            logprobs = logits.sub_(normalizers[chunk, None])
            factor = -logprob_grad[chunk, None]
            if trains_entropy:
                by_entropy = (logprobs + entropies[chunk, None]).mul_(-entropy_grad[chunk, None])
                factor = by_entropy.add_(factor)
            grad = logprobs.exp_().mul_(factor)
            here = _targets_in(chunk, rows, columns, head)
            places = (rows[here] - chunk.start, columns[here])
            grad = grad.index_put_(places, by_target[0, here], accumulate=True).to(hidden.dtype)
            hidden_grad[chunk] = grad @ head.weight
            head.add_gradient(grad, hidden[chunk])
        return hidden_grad, None, None, None


def _moments(logits: Tensor) -> Tensor:
    """Each row's log of the sum of exponentials, and its expected logit."""
    largest = logits.amax(dim=1)
    weights = (logits - largest[:, None]).exp_()
    total = weights.sum(dim=1)
    return torch.stack([largest + total.log(), weights.mul_(logits).sum(dim=1) / total])


def _chunks(hidden: Tensor) -> list[slice]:
    return [slice(start, start + CHUNK_ROWS) for start in range(0, len(hidden), CHUNK_ROWS)]


def _targets_in(chunk: slice, rows: Tensor, columns: Tensor, head: Head) -> Tensor:
    in_chunk = (rows >= chunk.start) & (rows < chunk.stop)
    in_shard = (columns >= 0) & (columns < len(head.weight))
    return (in_chunk & in_shard).nonzero()[:, 0]
