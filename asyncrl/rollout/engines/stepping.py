"""The embedded engine runs its model in one of two ways, which both keep a row for each sequence.

The batched way has its own cache, and runs all rows at once. The plain way gives each row
transformers' own cache and a pass of its own, so it also suits models with a recurrent state.
"""

import copy
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.general.forward import PackImages, has_three_axes, positions_of, run_model
from asyncrl.models.packing.pack import Pack, pack
from asyncrl.rollout.engines.kv_cache import KVCache


class Stepper(Protocol):
    """A stepper returns the logits for each row's next token."""

    def prefill(self, packed: Pack, images: PackImages, first_row: int, most_rows: int) -> Tensor:
        """Give the pack's sequences the rows from `first_row` on. Up to `most_rows` will follow."""

    def decode(self, tokens: np.ndarray, places: np.ndarray) -> Tensor:
        """Add a token to each row, at that place in its sequence."""

    def copy(self, source: int, target: int) -> None:
        """Overwrite one row with another."""


class BatchedStepper:
    def __init__(self, module: Any, cache: KVCache) -> None:
        self._module, self._cache = module, cache
        self._shifts: dict[int, int] = {}  # An image can take fewer positions than it has tokens.

    def prefill(self, packed: Pack, images: PackImages, first_row: int, most_rows: int) -> Tensor:
        self._cache.reserve(rows=most_rows)
        positions = positions_of(self._module, packed, images)
        for row, path in enumerate(packed.paths, first_row):
            self._shifts[row] = _shift_of(positions[..., path])
        attend, ends = self._cache.prefill(packed, first_row), [int(x[-1]) for x in packed.paths]
        return _logits_at(
            ends,
            self._module,
            packed.tokens[None],
            positions,
            images,
            attend=attend,
            use_cache=False,
        ).logits[0]

    def decode(self, tokens: np.ndarray, places: np.ndarray) -> Tensor:
        positions = places + [self._shifts[row] for row in range(len(places))]
        attend = self._cache.decode(places)
        output = run_model(
            self._module, tokens[:, None], positions[:, None], attend=attend, use_cache=False
        )
        return output.logits[:, 0]

    def copy(self, source: int, target: int) -> None:
        self._cache.copy(source, target)
        self._shifts[target] = self._shifts[source]


class PlainStepper:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._rows: dict[int, tuple[dict[str, Any], int]] = {}  # each row's cache and shift

    def prefill(self, packed: Pack, images: PackImages, first_row: int, most_rows: int) -> Tensor:
        logits = []
        for row, path in enumerate(packed.paths, first_row):
            alone = pack([packed.tokens[path]])
            positions = positions_of(self._module, alone, images)
            given = positions if has_three_axes(self._module) else None
            output = _logits_at(
                [-1], self._module, alone.tokens[None], given, images, use_cache=True
            )
            self._rows[row] = _cache_in(output), _shift_of(positions)
            logits.append(output.logits[0, -1])
        return torch.stack(logits)

    def decode(self, tokens: np.ndarray, places: np.ndarray) -> Tensor:
        logits, rows = [], {}
        for row, (token, place) in enumerate(zip(tokens, places, strict=True)):
            cache, shift = self._rows[row]
            given = np.array([[place + shift]]) if has_three_axes(self._module) else None
            output = run_model(self._module, np.array([[token]]), given, use_cache=True, **cache)
            rows[row] = _cache_in(output), shift
            logits.append(output.logits[0, -1])
        self._rows = rows  # This frees the caches of rows that have ended.
        return torch.stack(logits)

    def copy(self, source: int, target: int) -> None:
        # A row moves down only to fill a gap, and then its old place is given up.
        self._rows[target] = (
            self._rows.pop(source) if target < source else copy.deepcopy(self._rows[source])
        )


def _logits_at(places: list[int], module: Any, *inputs: Any, **arguments: Any) -> Any:
    """Run the model, and let only the tokens at these places reach its output layer."""
    head = module.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, hidden: (hidden[0][:, places],)):
        return run_model(module, *inputs, **arguments)


def _shift_of(positions: np.ndarray) -> int:
    return int(positions.max()) + 1 - positions.shape[-1]


def _cache_in(output: Any) -> dict[str, Any]:
    """Models have several names for their cache, and each takes it back under the same name."""
    (name, *_) = [x for x in ("cache", "past_key_values", "cache_params", "state") if x in output]
    return {name: output[name]}
