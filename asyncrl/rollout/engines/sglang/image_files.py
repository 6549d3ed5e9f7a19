"""This module hands processed images to the server, as files in the server's scratch folder."""

import json
from pathlib import Path

import numpy as np

from asyncrl.models.images import ImageReader, image_path
from asyncrl.rollout.engines.interface import Request


class ImageFiles:
    """An image is processed and written once, and its file stays while a request needs it."""

    def __init__(self, reader: ImageReader, folder: Path, dtype: str) -> None:
        self._reader, self._folder, self._dtype = reader, folder, dtype
        self._needed: dict[int, set[int]] = {}  # the keys of each request's images
        self._written: set[int] = set()

    def describe(self, request: Request, placeholder: int | None) -> list[str]:
        """Return the request's `image_data`, which `boot/processed_images.py` reads."""
        self._needed[request.id] = {image.key for image in request.images}
        # Any placeholders after those of the images were sampled, and are ordinary tokens.
        places = np.flatnonzero(np.array(request.context) == placeholder)
        entries = []
        for image in request.images:
            if image.key not in self._written:
                self._remove_unneeded()
                self._write(image.key)
            path = str(image_path(self._folder, image.key))
            entries.append({"path": path, "start": int(places[0]), "tokens": image.tokens})
            places = places[image.tokens :]
        return [json.dumps(entry) for entry in entries]

    def release(self, request_id: int) -> None:
        """Note that the request will not be sent again."""
        self._needed.pop(request_id, None)

    def _write(self, key: int) -> None:
        import torch  # A rollouter without images never imports torch.
        from safetensors.torch import save_file

        tensors = dict(self._reader.tensors_of(key))
        pixels = tensors["pixel_values"]
        tensors["pixel_values"] = pixels.to(getattr(torch, self._dtype)).contiguous()
        self._folder.mkdir(exist_ok=True)
        save_file(tensors, image_path(self._folder, key))
        self._written.add(key)

    def _remove_unneeded(self) -> None:
        for key in self._written.difference(*self._needed.values()):
            image_path(self._folder, key).unlink()
            self._written.remove(key)
