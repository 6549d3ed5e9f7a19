"""This module holds the embedded engine's cache, and the attention that reads and fills it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.models.architecture import Architecture
from asyncrl.models.fast_paths import random_tensors, small_pack
from asyncrl.models.general.attention import Attend
from asyncrl.models.packing.attention import layout_of, packed_attention
from asyncrl.models.packing.flash import Spans, flash_attention
from asyncrl.models.packing.pack import Pack
from asyncrl.models.packing.scores import AttentionOptions, attend_by_scores

# (queries by key head, a layer's cached keys and values, the scale) -> an output for each query
CachedAttention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


class KVCache:
    """The cache has a row for each running sequence. Rows stay contiguous, for a plain view."""

    def __init__(self, layers: int, dtype: torch.dtype, device: torch.device, flash: bool) -> None:
        # The first keys that arrive say how many heads there are, and how large they are.
        self._data = torch.zeros((layers, 2, 0, 0, 0, 0), dtype=dtype, device=device)
        self._device = device
        self._flash = flash

    def prefill(self, packed: Pack, first_row: int) -> Attend:
        """Return attention over a pack, which also gives each of its sequences a row."""
        lengths = [len(path) for path in packed.paths]
        end_row = first_row + len(lengths)
        self.reserve(end_row, max(lengths))
        self._data[:, :, first_row:end_row] = 0  # a mask would not hide a NaN that was left here
        layout = layout_of(packed, self._device, flash=self._flash)
        sources = self._index(np.concatenate(packed.paths))
        rows = self._index(np.repeat(np.arange(first_row, end_row), lengths))
        positions = self._index(packed.positions)[sources]

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
            if not self._data.shape[3]:
                layers, _, count, _, room, _ = self._data.shape
                self._data = self._data.new_zeros(
                    layers, 2, count, key.shape[1], room, key.shape[2]
                )
            keys, values = self._data[layer]
            keys[rows, :, positions] = key[sources]
            values[rows, :, positions] = value[sources]
            return packed_attention(query, key, value, layout, *options).unsqueeze(0)

        return attend

    def decode(self, positions: np.ndarray) -> Attend:
        """Return attention for one new token in each row."""
        count, length = len(positions), int(positions.max()) + 1
        self.reserve(count, length)
        rows, places = torch.arange(count, device=self._device), self._index(positions)
        read = self._flash_reader(positions) if self._flash else self._masked_reader(positions)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            keys, values = self._data[layer, :, :count]
            keys[rows, :, places] = key[:, :, 0]
            values[rows, :, places] = value[:, :, 0]
            grouped = query.reshape(count, keys.shape[1], -1, keys.shape[3])
            if options.window is not None and options.window >= length:
                options = options._replace(window=None)
            if options.is_usual:
                output = read(grouped, keys, values, options.scale)
            else:
                distance = places.view(-1, 1, 1, 1, 1) - torch.arange(length, device=self._device)
                visible = (distance >= 0) & (distance < (options.window or length))
                keys, values = keys[:, :, :length], values[:, :, :length]
                output = attend_by_scores(grouped[:, :, :, None], keys, values, visible, options)
            return output.reshape(count, 1, -1, keys.shape[3])

        return attend

    def copy(self, source: int, target: int) -> None:
        """Overwrite one row with another."""
        self._data[:, :, target] = self._data[:, :, source]

    def reserve(self, rows: int, length: int = 0) -> None:
        """Grow the cache, if need be, to hold so many rows of that length."""
        old = self._data
        shape = list(old.shape)
        if rows <= shape[2] and length <= shape[4]:
            return
        shape[2] = max(shape[2], rows)
        if length > shape[4]:
            shape[4] = length + max(32, length // 4)
        self._data = old.new_zeros(shape)
        self._data[:, :, : old.shape[2], :, : old.shape[4]] = old

    def _masked_reader(self, positions: np.ndarray) -> CachedAttention:
        """Heads that share keys pose as several queries of one head, which saves copying keys."""
        length = int(positions.max()) + 1
        visible = self._index(np.arange(length) <= positions[:, None, None, None])
        return lambda query, keys, values, scale: scaled_dot_product_attention(
            query, keys[:, :, :length], values[:, :, :length], attn_mask=visible, scale=scale
        )

    def _flash_reader(self, positions: np.ndarray) -> CachedAttention:
        """Each key head of a row poses as a sequence, so the kernel reads the cache where it is."""
        heads, room, size = self._data.shape[3:]
        used = np.repeat(positions + 1, heads).astype(np.int32)
        numbers = torch.arange(len(used) + 1, dtype=torch.int32, device=self._device)
        spans = Spans(numbers, numbers * room, 1, int(used.max()), self._index(used))
        return lambda query, keys, values, scale: flash_attention(
            query.flatten(0, 1), keys.view(-1, 1, size), values.view(-1, 1, size), spans, scale
        )

    def _index(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def cache_trial(model: Architecture, dtype: torch.dtype, flash: bool) -> list[Tensor]:
    """Run one layer's prefill of a small pack, and then a decode step."""
    cache = KVCache(1, dtype, torch.device("cuda"), flash)
    packed = small_pack()
    lengths = np.array([len(path) for path in packed.paths])

    def run(attend: Attend, rows: int, tokens: int) -> Tensor:
        heads = (model.heads, model.kv_heads, model.kv_heads)
        shapes = [(rows, count, tokens, model.head_size) for count in heads]
        query, key, value = random_tensors(dtype, *shapes)
        return attend(0, query, key, value, AttentionOptions())

    prefilled = run(cache.prefill(packed, first_row=0), 1, len(packed.tokens))
    return [prefilled, run(cache.decode(lengths), len(lengths), 1)]
