"""The embedded engine's cache of keys and values, and attention that reads and fills it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.models.architecture import Architecture
from asyncrl.packing.attention import layout_of, packed_attention
from asyncrl.packing.pack import Pack

# (layer, query, key, value) as [batch, heads, tokens, head size] -> [batch, tokens, heads, size]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class KVCache:
    """A row for each running sequence. Rows stay contiguous, so decoding reads a plain view."""

    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        shape = (model.layers, 2, 0, model.kv_heads, 0, model.head_size)
        self._data = torch.zeros(shape, dtype=dtype, device=device)
        self._device = device

    def prefill(self, packed: Pack, first_row: int) -> Attend:
        """Attention over a pack, which also gives each of its sequences a row."""
        lengths = [len(path) for path in packed.paths]
        end_row = first_row + len(lengths)
        self.reserve(end_row, max(lengths))
        self._data[:, :, first_row:end_row] = 0  # a mask would not hide a NaN that was left here
        layout = layout_of(packed, self._device)
        sources = self._index(np.concatenate(packed.paths))
        rows = self._index(np.repeat(np.arange(first_row, end_row), lengths))
        positions = self._index(packed.positions)[sources]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
            keys, values = self._data[layer]
            keys[rows, :, positions] = key[sources]
            values[rows, :, positions] = value[sources]
            return packed_attention(query, key, value, layout).unsqueeze(0)

        return attend

    def decode(self, positions: Tensor) -> Attend:
        """Attention for one new token in each row."""
        count, length = len(positions), int(positions.max()) + 1
        self.reserve(count, length)
        rows = torch.arange(count, device=self._device)
        visible = torch.arange(length, device=self._device) <= positions[:, None, None, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self._data[layer, :, :count, :, :length]
            keys[rows, :, positions] = key[:, :, 0]
            values[rows, :, positions] = value[:, :, 0]
            # Heads that share keys pose as several queries of one head, which saves copying keys.
            grouped = query.reshape(count, keys.shape[1], -1, keys.shape[3])
            output = scaled_dot_product_attention(grouped, keys, values, attn_mask=visible)
            return output.reshape(count, 1, -1, keys.shape[3])

        return attend

    def copy(self, source: int, target: int) -> None:
        self._data[:, :, target] = self._data[:, :, source]

    def reserve(self, rows: int, length: int = 0) -> None:
        old = self._data
        shape = list(old.shape)
        if rows <= shape[2] and length <= shape[4]:
            return
        shape[2] = max(shape[2], rows)
        if length > shape[4]:
            shape[4] = length + max(32, length // 4)
        self._data = old.new_zeros(shape)
        self._data[:, :, : old.shape[2], :, : old.shape[4]] = old

    def _index(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)
