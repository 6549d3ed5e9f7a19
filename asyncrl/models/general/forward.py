"""This module runs a transformers model on a pack, with the images that the pack's tokens mark."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.general.attention import attend_within
from asyncrl.models.images import ImageReader
from asyncrl.models.packing.attention import Layout
from asyncrl.models.packing.pack import Pack, pack
from asyncrl.models.packing.recurrent import Branches

PROBE = (1e-3, 1e9)  # What a model makes of these two logits shows its scale and its cap.


@dataclass(frozen=True)
class PackImages:
    """This record gives the tensors of the images that `mark_images` marked in a pack."""

    reader: ImageReader | None
    tokens_by_key: Mapping[int, int]

    def within(self, tokens: np.ndarray) -> list[dict[str, Tensor]]:
        """Return the tensors of each image among these tokens, in their order."""
        keys, found, place = -tokens[tokens < 0], [], 0
        while place < len(keys):
            assert self.reader is not None
            found.append(self.reader.tensors_of(int(keys[place])))
            place += self.tokens_by_key[int(keys[place])]
        return found


NO_IMAGES = PackImages(None, {})


def has_three_axes(module: Any) -> bool:
    """Qwen's models give an image's tokens a time, a row and a column for a position."""
    return hasattr(module.base_model, "get_rope_index")


def positions_of(module: Any, packed: Pack, images: PackImages) -> np.ndarray:
    """Return [1, tokens], or [3, 1, tokens] where images have positions on three axes."""
    if not has_three_axes(module) or packed.tokens.min() >= 0:
        return packed.positions[None]
    positions = np.tile(packed.positions, (3, 1))
    for path in packed.paths:
        tokens = packed.tokens[path]
        if grids := [image["image_grid_thw"] for image in images.within(tokens)]:
            ids = torch.from_numpy(tokens)[None]
            found, _ = module.base_model.get_rope_index(
                ids, mm_token_type_ids=(ids < 0).int(), image_grid_thw=torch.cat(grids)
            )
            positions[:, path] = found[:, 0].numpy()
    return positions[:, None]


def run_model(
    module: Any,
    tokens: np.ndarray,
    positions: np.ndarray | None,
    images: PackImages = NO_IMAGES,
    **arguments: Any,
) -> Any:
    """Call the model on marked tokens of [rows, length]. Positions may be left to it."""
    embedding = module.get_input_embeddings()
    device = embedding.weight.device
    if positions is not None:
        arguments["position_ids"] = torch.from_numpy(positions).to(device)
    if not (shown := images.within(tokens)):
        return module(input_ids=torch.from_numpy(tokens).to(device), **arguments)
    # The model takes every placeholder id for a part of an image, even one that it has sampled.
    # So the ids that it looks at lack those, and its embedding is given the true ones.
    placeholder = module.config.image_token_id
    seen = np.where(tokens < 0, placeholder, np.where(tokens == placeholder, 0, tokens))
    true = torch.from_numpy(np.where(tokens < 0, placeholder, tokens)).to(device)
    for name, first in shown[0].items():
        has_tiles = shown[0]["pixel_values"].ndim == 5  # Its axes start with the row and the tile.
        if isinstance(first, Tensor):
            joined = torch.cat([image[name] for image in shown], dim=int(has_tiles))
            arguments[name] = joined.to(device)
    with embedding.register_forward_pre_hook(lambda *_: (true,)):
        return module(input_ids=torch.from_numpy(seen).to(device), **arguments)


class HeadTap:
    """A tap takes the hidden states that reach the output layer, which then computes no logits."""

    def __init__(self, module: Any) -> None:
        self._head = module.get_output_embeddings()
        self._hidden: list[Tensor] = []
        # The first pass finds these two, which say what the model does to its logits.
        self.scale = 0.0
        self.cap: float | None = None

    @contextlib.contextmanager
    def _in_place(self) -> Iterator[None]:
        self._head.forward = self._take
        try:
            yield
        finally:
            del self._head.forward

    def _take(self, hidden: Tensor) -> Tensor:
        self._hidden.append(hidden)
        return torch.tensor([[PROBE]], device=hidden.device)

    def run(self, *arguments: Any, **options: Any) -> Tensor:
        """Call `run_model` on one row, and return the output layer's input for each token."""
        with self._in_place():
            logits = run_model(*arguments, use_cache=False, **options).logits
        if not self.scale:
            small, large = logits.flatten().tolist()
            self.scale = float(f"{small / PROBE[0]:.6g}")
            self.cap = large if large < 1e-3 * self.scale * PROBE[1] else None
        return self._hidden.pop()[0]

    def as_the_model_does(self, logits: Tensor) -> Tensor:
        """Apply the model's scale and cap to the output layer's result."""
        logits = logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


def hidden_states(
    module: Any, tap: HeadTap, packed: Pack, layout: Layout | None, images: PackImages = NO_IMAGES
) -> Tensor:
    """Return the output layer's input for each of a pack's tokens.

    Without a layout this takes the plain path, on which each sequence has a pass of its own.
    """
    if layout is not None:
        positions = positions_of(module, packed, images)
        branches = Branches.of(packed, layout.key_index.device)
        return tap.run(
            module,
            packed.tokens[None],
            positions,
            images,
            attend=attend_within(layout),
            branches=branches,
        )
    parts = []
    for path, added in zip(packed.paths, packed.added, strict=True):
        alone = pack([packed.tokens[path]])
        own = positions_of(module, alone, images) if has_three_axes(module) else None
        parts.append(tap.run(module, alone.tokens[None], own, images)[len(path) - added :])
    return torch.cat(parts)
