"""Causal attention over a pack, one sequence at a time, so that no mask spans the pack."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.packing.pack import Pack


@dataclass(frozen=True)
class Layout:
    """For each run of one sequence's tokens: those are its queries, and their path its keys."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor


def spans_of(size: int, rank: int, ranks: int) -> list[range]:
    """One rank's tokens. An early and a late part, since later tokens attend to more."""
    if ranks == 1:
        return [range(size)]
    part = size // (2 * ranks)
    return [range(number * part, (number + 1) * part) for number in (rank, 2 * ranks - 1 - rank)]


def places_of(size: int, rank: int, ranks: int) -> np.ndarray:
    return np.concatenate([np.arange(s.start, s.stop) for s in spans_of(size, rank, ranks)])


def layout_of(packed: Pack, device: torch.device, rank: int = 0, ranks: int = 1) -> Layout:
    """For one rank's queries, and the keys of all ranks, one rank after the other."""
    size, ends = len(packed.tokens), np.cumsum(packed.added).tolist()
    query_lengths, paths = [], []
    for span in spans_of(size, rank, ranks):
        for path, added, end in zip(packed.paths, packed.added, ends, strict=True):
            first, last = max(end - added, span.start), min(end, span.stop)
            if first < last:
                query_lengths.append(last - first)
                paths.append(path[: len(path) - (end - last)])
    gathered = np.concatenate([places_of(size, other, ranks) for other in range(ranks)])
    key_index = torch.from_numpy(gathered.argsort()[np.concatenate(paths)])
    return Layout(query_lengths, [len(path) for path in paths], key_index.to(device))


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None = None
) -> Tensor:
    """Inputs and output are [tokens, heads, head size]; keys and values may have fewer heads."""
    queries = query.split(layout.query_lengths)
    keys = key.index_select(0, layout.key_index).split(layout.key_lengths)
    values = value.index_select(0, layout.key_index).split(layout.key_lengths)
    runs = zip(queries, keys, values, strict=True)
    return torch.cat([_attend(*run, scale) for run in runs])


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    # The queries are the end of the sequence, so the causal triangle ends at the last key.
    # Its lengths are set afterwards: the constructor reserves unused memory for their product.
    causal = causal_lower_right(0, 0)
    causal.seq_len_q, causal.seq_len_kv = len(query), len(key)
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, attn_mask=causal, scale=scale, enable_gqa=True
    )
    return output.squeeze(0).transpose(0, 1)
