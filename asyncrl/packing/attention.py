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
    """For each sequence that added tokens: those are its queries, and its whole path its keys."""

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor


def layout_of(packed: Pack, device: torch.device) -> Layout:
    paths = [path for path, added in zip(packed.paths, packed.added, strict=True) if added]
    return Layout(
        query_lengths=[added for added in packed.added if added],
        key_lengths=[len(path) for path in paths],
        key_index=torch.from_numpy(np.concatenate(paths)).to(device),
    )


def packed_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    """Inputs and output are [tokens, heads, head size]; keys and values may have fewer heads."""
    queries = query.split(layout.query_lengths)
    keys = key.index_select(0, layout.key_index).split(layout.key_lengths)
    values = value.index_select(0, layout.key_index).split(layout.key_lengths)
    return torch.cat([_attend(*one) for one in zip(queries, keys, values, strict=True)])


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # The queries are the end of the sequence, so the causal triangle ends at the last key.
    # Its lengths are set afterwards: the constructor reserves unused memory for their product.
    causal = causal_lower_right(0, 0)
    causal.seq_len_q, causal.seq_len_kv = len(query), len(key)
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, attn_mask=causal, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)
