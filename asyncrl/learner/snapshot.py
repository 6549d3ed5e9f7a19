"""A snapshot keeps an earlier state of the weights, to run the same model with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Snapshot:
    """A snapshot copies only what is trained, so with LoRA it is tiny, unless it is `whole`."""

    def __init__(self, policy: Any, whole: bool = False) -> None:
        self._parameters = [p for p in policy.parameters() if whole or p.requires_grad]
        if whole:
            self._parameters += [x for _, x, rule in policy.model_tensors() if rule.is_buffer]
        self._copies = [parameter.detach().clone() for parameter in self._parameters]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Let the model have the snapshot's weights inside the block, without gradients."""
        self._swap()
        try:
            with torch.no_grad():
                yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, parameter in enumerate(self._parameters):
            parameter.data, self._copies[index] = self._copies[index], parameter.data
