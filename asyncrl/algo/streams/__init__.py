"""A stream is a named value for each token, such as an expert choice or a log-probability.

Each module of this package describes one stream, in a `Stream` that it calls `STREAM`. The queue
and the rollouter import all of them, so none may import torch at its top.
"""

import importlib
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.config import Config
from asyncrl.errors import RunError
from asyncrl.models.architecture import Architecture
from asyncrl.trajectory import Prompt, Trajectory

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FromEngine:
    """The engine reports a value for each token that it has read, each value only once."""


@dataclass(frozen=True)
class FromResponse:
    """The rollouter calls `compute` on each finished response, and samples nothing meanwhile."""

    compute: Callable[[Config, Prompt, Trajectory], ArrayLike]


@dataclass(frozen=True)
class FromScoring:
    """A finished response gets the values while it is scored, from whatever the stream names."""


@dataclass(frozen=True)
class FromReferencePass:
    """The learner runs the reference, and gives `compute` its logprobs and entropies."""

    compute: Callable[["Tensor", "Tensor"], "Tensor"]


@dataclass(frozen=True)
class Stream:
    """This record says what a stream holds, when it is wanted, and where its values come from."""

    name: str
    dtype: str  # NumPy's name for the type in which the values travel
    source: FromEngine | FromResponse | FromScoring | FromReferencePass
    # A loss that names the stream in its `LossNeeds` gets it too, whatever this says.
    is_wanted: Callable[[Config], bool] = lambda config: False
    shape: Callable[[Architecture], tuple[int, ...]] | None = None  # None: one number a token
    covers_prompt: bool = False  # the values start at the prompt's first token
    fill: float = 0  # stands for the tokens after the last one that has a value
    is_read_by_model: bool = False  # layers find it in `MicroBatch.input_streams`
    is_by_layer: bool = False  # a value's first axis is the layer, so a stage gets only its own

    def __post_init__(self) -> None:
        if isinstance(self.source, FromEngine) and not self.covers_prompt:
            raise ValueError(
                f"The stream {self.name} must cover the prompt, because an engine cannot tell "
                "where the prompt of a continued response ends."
            )
        if not self.travels and (self.covers_prompt or self.is_read_by_model):
            raise ValueError(
                f"The stream {self.name} comes from a pass, which has values only for sampled "
                "tokens, and only for the loss."
            )

    @property
    def travels(self) -> bool:
        """A stream travels if its values are made before the learner, and so are sent and saved."""
        return not isinstance(self.source, FromReferencePass)

    def shape_for(self, model: Architecture) -> tuple[int, ...]:
        """Return the shape of one token's value."""
        return self.shape(model) if self.shape else ()

    def bytes_per_token(self, model: Architecture) -> int:
        return math.prod(self.shape_for(model)) * np.dtype(self.dtype).itemsize

    def blank(self, tokens: int, shape: tuple[int, ...]) -> np.ndarray:
        """Return the fill value for so many tokens, in a wider type if `dtype` cannot hold it."""
        dtype = np.dtype(self.dtype)
        if np.asarray(self.fill).astype(dtype) != self.fill:
            dtype = np.promote_types(dtype, np.min_scalar_type(self.fill))
        return np.full((tokens, *shape), self.fill, dtype)

    def encode(self, values: ArrayLike, tokens: int, model: Architecture) -> bytes:
        """Turn the values of so many tokens into the bytes that a trajectory holds."""
        array, expected = np.asarray(values, self.dtype), (tokens, *self.shape_for(model))
        if array.shape != expected:
            raise RunError(
                f"The stream {self.name} must give values of shape {expected}, not {array.shape}."
            )
        return array.tobytes()

    def decode(self, response: Trajectory, model: Architecture) -> np.ndarray:
        """Return the values that a response holds, which may end before its tokens do."""
        content, shape = response.streams.get(self.name, b""), self.shape_for(model)
        tokens = len(content) // self.bytes_per_token(model)
        return np.frombuffer(content, self.dtype, tokens * math.prod(shape)).reshape(tokens, *shape)

    def numbers_of(self, response: Trajectory) -> np.ndarray:
        """Return a value for each of a response's tokens, for a stream of one number a token."""
        values = self.blank(len(response.tokens), ())
        known = np.frombuffer(response.streams.get(self.name, b""), self.dtype)[: len(values)]
        values[: len(known)] = known
        return values

    def values_of(
        self, response: Trajectory, prompt_length: int, model: Architecture
    ) -> np.ndarray:
        """Return a value for every token of the prompt and then of the response."""
        values = self.blank(prompt_length + len(response.tokens), self.shape_for(model))
        covered = values if self.covers_prompt else values[prompt_length:]
        known = self.decode(response, model)[: len(covered)]
        covered[: len(known)] = known
        return values


def all_streams() -> dict[str, Stream]:
    """Find the stream of each module in this package, and return them by name."""
    streams: dict[str, Stream] = {}
    for module in pkgutil.iter_modules(__path__):
        stream = importlib.import_module(f"{__name__}.{module.name}").STREAM
        if stream.name in streams:
            raise RunError(f"Two modules of {__name__} define a stream named {stream.name}.")
        streams[stream.name] = stream
    return streams
