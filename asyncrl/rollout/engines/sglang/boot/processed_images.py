"""This module replaces SGLang's image processing, since the rollouter has done that already.

SGLang's own processors decode a request's ids, find placeholders in the text, and resize each image
again for each request. Its ids and pixels could then differ from the learner's, and a placeholder
that the model has sampled would be taken for an image.
"""

import hashlib
import json
from typing import Any

import torch
from safetensors.torch import load_file
from sglang.srt.managers import tokenizer_manager
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput


def install() -> None:
    tokenizer_manager.import_processors = lambda *_, **__: None
    tokenizer_manager.get_processor_wrapper = lambda: None
    tokenizer_manager.get_mm_processor = lambda config, *_, **__: ProcessedImages(config)


class ProcessedImages:
    """Each entry of a request's `image_data` is JSON, with a file of tensors and its place."""

    prefer_tokenized_input = True

    def __init__(self, config: Any) -> None:
        self._config = config

    async def process_mm_data_async(
        self, *, image_data: list[str], input_text: list[int], request_obj: Any, **_: object
    ) -> Any:
        ids = list(input_text)
        images = [_read_image(request_obj.cache_salt, **json.loads(x)) for x in image_data]
        positions = _positions(len(ids), images, self._config.vision_config.spatial_merge_size)
        return MultimodalProcessorOutput(
            mm_items=images,
            input_ids=ids,
            padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(ids, images),
            im_token_id=self._config.image_token_id,
            mrope_positions=positions,
            mrope_position_delta=(positions.max() + 1 - len(ids)).view(1, 1),
        )

    def finalize_cache_identities(self, output: Any) -> None:
        """The images have their identities already."""

    def shutdown(self) -> None:
        """There are no workers to stop."""


def _read_image(cache_salt: str, path: str, start: int, tokens: int) -> Any:
    tensors = load_file(path)
    image = MultimodalDataItem(
        modality=Modality.IMAGE,
        feature=tensors.pop("pixel_values"),
        offsets=[(start, start + tokens - 1)],
        model_specific_data=tensors,
    )
    # SGLang caches embeddings and prefixes by this identity. The salt changes with the weights.
    image.set_identity(hashlib.sha256(f"{cache_salt} {path}".encode()).digest())
    return image


def _positions(length: int, images: list[Any], merge_size: int) -> torch.Tensor:
    """Return each token's time, row and column. For text, the three are equal."""
    positions = torch.arange(length).repeat(3, 1)
    for image in images:
        ((start, last),) = image.offsets
        frames, height, width = image.image_grid_thw[0].tolist()
        grid = frames, height // merge_size, width // merge_size
        cells = torch.cartesian_prod(*map(torch.arange, grid)).T
        positions[:, start : last + 1] = positions[0, start] + cells
        positions[:, last + 1 :] -= cells.shape[1] - max(grid)
    return positions
