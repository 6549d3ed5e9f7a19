"""This module computes causal attention over a pack.

Each run of tokens has its own keys, so no mask spans the pack.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.models.packing.flash import Spans, flash_attention
from asyncrl.models.packing.pack import Pack
from asyncrl.models.packing.scores import AttentionOptions, attend_by_scores
from asyncrl.models.recompute import recomputed

CPU_RUN_TOKENS = 128  # short runs are joined up to this, since a call costs more than they do
SCORED_QUERIES = 256  # Attention with a window, sinks or a cap holds the scores of so many.


class TokenRun(NamedTuple):
    """A run is some tokens that stand together in a pack, with those that they attend to."""

    queries: int
    keys: np.ndarray  # places in the pack
    visible: np.ndarray | None = None  # [query, key]. None: the queries are the last of the keys


@dataclass(frozen=True)
class Layout:
    """A layout tells attention which keys each run of a pack's queries may see."""

    query_lengths: list[int]  # the number of queries in each run
    key_lengths: list[int]
    key_index: Tensor
    masks: list[Tensor | None]
    spans: Spans | None  # set only if all runs go to the flash kernel in one call
    key_positions: np.ndarray  # each key's position within its sequences
    query_positions: np.ndarray


def spans_of(size: int, rank: int, ranks: int) -> list[range]:
    """Give one rank an early and a late part of the pack, since later tokens attend to more."""
    if ranks == 1:
        return [range(size)]
    part = size // (2 * ranks)
    return [range(number * part, (number + 1) * part) for number in (rank, 2 * ranks - 1 - rank)]


def places_of(size: int, rank: int, ranks: int) -> np.ndarray:
    """Return where one context-parallel rank's tokens stand in a pack of this size."""
    return np.concatenate([np.arange(s.start, s.stop) for s in spans_of(size, rank, ranks)])


def layout_of(
    packed: Pack, device: torch.device, rank: int = 0, ranks: int = 1, flash: bool = False
) -> Layout:
    """Lay out one rank's queries, and the keys of all ranks, one rank after the other."""
    size, ends = len(packed.tokens), np.cumsum(packed.added).tolist()
    runs = []
    for span in spans_of(size, rank, ranks):
        for path, added, end in zip(packed.paths, packed.added, ends, strict=True):
            first, last = max(end - added, span.start), min(end, span.stop)
            if first < last:
                runs.append(TokenRun(last - first, path[: len(path) - (end - last)]))
    if device.type == "cpu":  # on a GPU, a mask would rule out the fused kernel
        runs = _join_short(runs)
    gathered = np.concatenate([places_of(size, other, ranks) for other in range(ranks)])
    key_index = torch.from_numpy(gathered.argsort()[np.concatenate([run.keys for run in runs])])
    queries, keys = [run.queries for run in runs], [len(run.keys) for run in runs]
    return Layout(
        queries,
        keys,
        key_index.to(device),
        [None if run.visible is None else torch.from_numpy(run.visible) for run in runs],
        Spans.of(queries, keys, device) if flash else None,
        packed.positions[np.concatenate([run.keys for run in runs])],
        packed.positions[places_of(size, rank, ranks)],
    )


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """Attend over tensors of [tokens, heads, head size]. Keys and values may have fewer heads."""
    select = _SelectKeys.apply if key.is_cuda else lambda x, index: x.index_select(0, index)
    key, value = select(key, layout.key_index), select(value, layout.key_index)
    if window is not None and window > layout.key_positions.max():
        window = None
    if not (options := AttentionOptions(scale, window, sinks, cap)).is_usual:
        return _attend_in_blocks(query, key, value, layout, options)
    if layout.spans is not None:
        return flash_attention(query, key, value, layout.spans, scale)
    if key.is_cuda and key.dtype == torch.float32:
        # With grouped heads, float32 would fall to the kernel that holds every query-key score.
        group = query.shape[1] // key.shape[1]
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    queries = query.split(layout.query_lengths)
    keys, values = key.split(layout.key_lengths), value.split(layout.key_lengths)
    runs = zip(queries, keys, values, layout.masks, strict=True)
    return torch.cat([_attend(*run, scale) for run in runs])


def _attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: AttentionOptions
) -> Tensor:
    """Hold the scores of only one block of queries, and compute them again for the gradient."""
    heads, window = key.shape[1], options.window or len(key)
    positions = [
        torch.from_numpy(x).to(key.device) for x in (layout.query_positions, layout.key_positions)
    ]
    by_query = [x.split(layout.query_lengths) for x in (query, positions[0])]
    by_key = [x.split(layout.key_lengths) for x in (key, value, positions[1])]

    def attend(
        query: Tensor, key: Tensor, value: Tensor, at: Tensor, keys_at: Tensor, mask: Tensor | None
    ) -> Tensor:
        distance = at[:, None] - keys_at
        visible = (distance >= 0 if mask is None else mask) & (distance < window)
        query = query.transpose(0, 1).unflatten(0, (heads, -1))
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        return attend_by_scores(query, key, value, visible, options).flatten(0, 1).transpose(0, 1)

    outputs = []
    for queries, at, keys, values, keys_at, mask in zip(
        *by_query, *by_key, layout.masks, strict=True
    ):
        for first in range(0, len(queries), SCORED_QUERIES):
            block, own_key = slice(first, first + SCORED_QUERIES), len(keys) - len(queries) + first
            seen = slice(max(own_key - window + 1, 0), own_key + SCORED_QUERIES)
            if mask is not None:  # Joined runs are short, and their keys are of several sequences.
                seen = slice(None)
            inputs = (queries[block], keys[seen], values[seen], at[block], keys_at[seen], mask)
            outputs.append(recomputed(attend, *inputs))
    return torch.cat(outputs)


class _SelectKeys(torch.autograd.Function):
    """This `index_select` sums a shared prefix's gradients in float32 and in a fixed order.

    On a GPU, torch's own backward pass adds them in 16 bits, in whatever order its threads arrive.
    """

    @staticmethod
    def forward(ctx: Any, keys: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = keys.shape
        return keys.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        total.index_put_(ctx.saved_tensors, gradient.float(), accumulate=True)
        return total.to(gradient.dtype), None


def _join_short(runs: list[TokenRun]) -> list[TokenRun]:
    batches: list[list[TokenRun]] = []
    for run in runs:
        if batches and sum(x.queries for x in batches[-1]) + run.queries <= CPU_RUN_TOKENS:
            batches[-1].append(run)
        else:
            batches.append([run])
    return [batch[0] if len(batch) == 1 else _join(batch) for batch in batches]


def _join(runs: list[TokenRun]) -> TokenRun:
    keys = np.unique(np.concatenate([run.keys for run in runs]))
    # A query sees those keys of its own run that do not come after it.
    visible = [np.isin(keys, x.keys) & (keys <= x.keys[-x.queries :, None]) for x in runs]
    return TokenRun(sum(run.queries for run in runs), keys, np.concatenate(visible))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    if mask is None:
        # Its lengths are set afterwards: the constructor reserves unused memory for their product.
        mask = causal = causal_lower_right(0, 0)
        causal.seq_len_q, causal.seq_len_kv = len(query), len(key)
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, attn_mask=mask, scale=scale, enable_gqa=True
    )
    return output.squeeze(0).transpose(0, 1)
