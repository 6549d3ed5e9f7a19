"""These Triton kernels read a chunk's logits once a pass, where torch's take some 25 reads.

Each program handles one row. `logprobs.py` has the same arithmetic in plain torch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
WARPS = 8


def moments(logits: Tensor) -> Tensor:
    """Return [2, rows]: each row's log of the sum of exponentials, and its expected logit."""
    rows, width = logits.shape
    out = logits.new_empty(rows, 2)
    _moments[(rows,)](logits, out, WIDTH=width, BLOCK=BLOCK, num_warps=WARPS)
    return out.T


def logits_gradient(
    logits: Tensor,
    by_row: Tensor,  # [rows, 4]: normalizer, entropy, and the gradients for log p and the entropy
    row_starts: Tensor,  # where each row's targets start in the next two, and the last row's end
    columns: Tensor,
    by_target: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Return the gradient by the logits, from those by the log-probabilities and entropies."""
    rows, width = logits.shape
    out = torch.empty_like(logits, dtype=dtype)
    tensors = (logits, by_row, row_starts, columns, by_target, out)
    _logits_gradient[(rows,)](*tensors, WIDTH=width, BLOCK=BLOCK, num_warps=WARPS)
    return out


@triton.jit
def _moments(logits, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full((), -1e30, tl.float32)  # not infinite, since that times zero is NaN
    total = tl.full((), 0.0, tl.float32)
    weighted = tl.full((), 0.0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        places = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + places, mask=places < WIDTH, other=-1e30)
        new_largest = tl.maximum(largest, tl.max(values, axis=0))
        weights = tl.exp(values - new_largest)
        shrink = tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, axis=0)
        weighted = weighted * shrink + tl.sum(weights * values, axis=0)
        largest = new_largest
    tl.store(out + 2 * row, largest + tl.log(total))
    tl.store(out + 2 * row + 1, weighted / total)


@triton.jit
def _logits_gradient(  # type: ignore[no-untyped-def]
    logits, by_row, row_starts, columns, by_target, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    normalizer = tl.load(by_row + 4 * row)
    entropy = tl.load(by_row + 4 * row + 1)
    logprob_grad = tl.load(by_row + 4 * row + 2)
    entropy_grad = tl.load(by_row + 4 * row + 3)
    first_target = tl.load(row_starts + row)
    end_target = tl.load(row_starts + row + 1)
    for start in range(0, WIDTH, BLOCK):
        places = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + places, mask=places < WIDTH, other=-1e30)
        logprobs = values - normalizer
        grad = -tl.exp(logprobs) * (logprob_grad + entropy_grad * (logprobs + entropy))
        # The one-hot part is added before rounding, because 1 - p is tiny for a likely token.
        target = first_target
        while target < end_target:
            grad += tl.where(places == tl.load(columns + target), tl.load(by_target + target), 0.0)
            target += 1
        tl.store(out + row * WIDTH + places, grad.to(out.dtype.element_ty), mask=places < WIDTH)
