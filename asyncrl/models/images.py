"""This module turns a run's stored images into the tensors that its model takes."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncrl.trajectory import Image

if TYPE_CHECKING:
    from torch import Tensor

IMAGES_KEPT = 32  # so that a group's image is processed once, however its responses are batched
REPEATED_TOKEN = re.compile(r"(<[\w|]{1,40}>)(?: ?\1){7,}")


def image_name(key: int) -> str:
    return f"{key:016x}"


def image_path(folder: Path, key: int) -> Path:
    return folder / image_name(key)


def shorten_placeholders(text: str) -> str:
    """Show each long run of one special token in a decoded prompt as that token and a count."""
    return REPEATED_TOKEN.sub(lambda run: f"{run[1]}[{run[0].count(run[1]):,} times]", text)


def mark_images(tokens: np.ndarray, images: Sequence[Image], placeholder: int | None) -> np.ndarray:
    """Replace each image's placeholder ids by its negated key.

    Two marked sequences then start alike only as far as their images are the same too. A
    placeholder that the model itself sampled belongs to no image, and keeps its id.
    """
    if not images:
        return tokens
    keys = np.repeat([image.key for image in images], [image.tokens for image in images])
    marked = tokens.astype(np.int64)
    marked[np.flatnonzero(tokens == placeholder)[: len(keys)]] = -keys
    return marked


class ImageReader:
    """A reader processes the images in a folder, with the processor among the model's files."""

    def __init__(self, model_files: Path, folder: Path) -> None:
        self._model_files, self._folder = model_files, folder
        self.tensors_of = functools.lru_cache(IMAGES_KEPT)(self._process)

    @functools.cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self._model_files, backend="pil")

    def _process(self, key: int) -> dict[str, "Tensor"]:
        """Return what the processor makes of one image, such as its `pixel_values`."""
        import PIL.Image

        with PIL.Image.open(image_path(self._folder, key)) as image:
            return dict(self._processor(images=[image.convert("RGB")], return_tensors="pt"))
