"""The FlashAttention kernel that torch ships attends over many sequences in one call.

This calls the operator behind `torch.nn.attention.varlen`, because that wrapper takes neither
grouped heads nor a partly filled cache in torch 2.11. It needs 16 bits, and Ampere or newer.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Spans:
    """Spans say where each sequence's queries and keys start, and where the last one ends."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    used_keys: Tensor | None = None  # each sequence's number of keys, if a cache has room for more

    @classmethod
    def of(cls, queries: list[int], keys: list[int], device: torch.device) -> Self:
        """Make the spans of sequences with these numbers of queries and of keys."""
        starts = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (queries, keys))
        query_starts, key_starts = (torch.from_numpy(each).to(device) for each in starts)
        # An upper bound will do, and with 1 the kernel would take its path for decoding.
        return cls(query_starts, key_starts, max(2, *queries), max(keys))


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None = None
) -> Tensor:
    """Attend causally over [tokens, heads, head size]. A sequence's queries are its last tokens."""
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        spans.query_starts,
        spans.key_starts,
        spans.most_queries,
        spans.most_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        seqused_k=spans.used_keys,
    )[0]
