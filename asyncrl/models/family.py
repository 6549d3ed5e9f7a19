"""The records in which a model family describes its layers, its tensors and its costs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from torch import Tensor

    from asyncrl.models.architecture import Architecture

# Tensor parallelism splits rows, columns or the padded vocabulary. An expert's tensor is never
# split: it lies whole on the ranks that hold the expert.
Split = Literal["none", "rows", "columns", "vocabulary", "experts"]

# A router weighs the experts that it chooses for a token in one of these ways.
Router = Literal[
    "softmax",  # The chosen experts keep their shares of a softmax over all the experts.
    "normalized_softmax",  # Those shares are scaled to sum to 1.
    "biased_sigmoid",  # A stored bias steers the choice, and their sigmoids are scaled to sum to 1.
]

# The learner has these names for the tensors outside the layers.
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
CARRIED = (
    "carried."  # The first stage holds the buffers whose names start so, and never reads them.
)


@dataclass(frozen=True)
class LatentShape:
    """Latent attention makes all heads' keys and values from one narrow vector for each token.

    A query or a key has `Architecture.head_size` numbers, of which the last are rotated.
    """

    query_rank: int | None  # With None, the queries come straight from the layer's input.
    key_value_rank: int
    rotary_size: int
    value_size: int
    is_interleaved: bool  # The rotation pairs neighbouring numbers, and not the two halves.
    score_gain: float = 1.0  # It multiplies the products of queries and keys.


@dataclass(frozen=True)
class LinearShape:
    """Linear attention is a short convolution and the gated delta rule, whose state is fixed."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int

    @property
    def channels(self) -> tuple[int, int, int]:
        """These are the widths of a token's queries, keys and values, which are convolved."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Layer:
    """A layer is attention and then a gated MLP, or a router and experts in the MLP's place.

    The numbers of heads and of experts are the same in all layers, so `Architecture` has them.
    """

    mlp_size: int  # With a router, this is the size of one expert.
    router: Router | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    # At most one of these two takes the place of grouped-query attention.
    latent: LatentShape | None = None
    linear: LinearShape | None = None
    gates_attention: bool = False  # Each query is followed by a gate for its head's output.
    offsets_norms: bool = False  # A norm's weights are stored as differences from 1.
    shared_size: int = 0  # Every token also goes through a shared expert of this size.
    gates_shared: bool = False  # A sigmoid of the layer's input weighs the shared expert.
    # A biased router divides the experts into groups, chooses within the groups whose two best
    # experts score highest, and multiplies the chosen experts' weights by its gain.
    expert_groups: int = 1
    chosen_groups: int = 1
    router_gain: float = 1.0


@dataclass(frozen=True)
class TensorRule:
    """A rule says which Hugging Face tensors one of the learner's holds, and how it is split."""

    shapes: Mapping[str, tuple[int, ...]]  # The names are in the order in which they are fused.
    split: Split = "none"
    # The fused tensors take turns, with so many rows each. By default one follows the other.
    interleaved_rows: tuple[int, ...] = ()
    is_buffer: bool = False  # A buffer is loaded, published and saved, but never trained.
    # If given, each Hugging Face tensor is the view with these strides and this offset.
    views: tuple[tuple[tuple[int, ...], int], ...] = ()
    is_float32: bool = False  # The tensor stays in float32 where the others have 16 bits.

    @property
    def is_matrix(self) -> bool:
        return all(len(shape) == 2 for shape in self.shapes.values())

    @property
    def takes_adapter(self) -> bool:
        """LoRA adapts the projections of attention and of a dense MLP."""
        return self.is_matrix and self.split in ("rows", "columns")

    def views_of(self, tensor: "Tensor") -> tuple["Tensor", ...]:
        """Return the Hugging Face tensors within a contiguous tensor, if the rule has `views`."""
        return tuple(
            tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
            for shape, (strides, offset) in zip(self.shapes.values(), self.views, strict=True)
        )

    def with_prefix(self, prefix: str) -> Self:
        return replace(self, shapes={prefix + name: shape for name, shape in self.shapes.items()})


TensorRules = dict[str, TensorRule]  # The keys are the names in Megatron's torch modules.


@dataclass(frozen=True)
class Family:
    """A family holds all that asyncrl knows about the models of one `model_type`.

    Only `read_config` may use transformers, because the learner calls the other functions.
    """

    name: str  # This is the `model_type` in config.json.
    # This raises ConfigError for whatever the learner would compute differently from transformers.
    read_config: Callable[[Any], "Architecture"]
    layers: Callable[["Architecture"], list[Layer]]

    # The parameter count and the FLOPs for a token follow from the tensors.
    outer_tensors: Callable[["Architecture"], TensorRules]
    layer_tensors: Callable[["Architecture", Layer], TensorRules]  # Names are within the layer.
    layer_prefix: str  # In files, it comes before those names, with the layer's index for {}.

    # These give a layer's FLOPs for two tokens in attention, and how many numbers it caches for a
    # token on each of so many tensor-parallel ranks.
    pair_flops: Callable[["Architecture", Layer], int]
    cached_numbers: Callable[["Architecture", Layer, int], int]

    mlp_size_keys: tuple[str, ...]  # The doctor lowers these keys of the config to shrink a model.
    shares_prefixes: bool = True  # Sequences that start alike may be packed as a prefix tree.
    has_embedded_engine: bool = True  # Without one, only SGLang can sample from the model.
