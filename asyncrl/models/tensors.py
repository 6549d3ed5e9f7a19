"""This module finds each of a model's tensors in its files, and reads it with any adapter merged.

Every role that starts from a model's folder reads it here, so all of them get the same weights.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from asyncrl.models.adapter import LoraFactors, PeftAdapter, read_adapter, refusal
from asyncrl.models.architecture import Architecture, embedding_name, output_name, tensor_shapes
from asyncrl.models.folder import StoredTensor, StoredWeights, stored_tensors

if TYPE_CHECKING:
    from torch import Tensor

ALL = slice(None)
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
COMPARED_ROWS = 4096


@dataclass(frozen=True)
class TensorOrigin:
    """This record says where one of the model's tensors comes from."""

    stored: StoredTensor
    shape: tuple[int, ...]
    expert: int | None = None  # If experts are stored fused, this says which one it is.
    first_row: int = 0
    factors: LoraFactors | None = None
    is_transposed: bool = False  # The file has the last two of three axes the other way round.


def find_tensors(weights: StoredWeights, model: Architecture) -> dict[str, TensorOrigin]:
    """Return all that the files hold, under the model's names wherever it has one for them."""
    needed = tensor_shapes(model)
    stored, aliases = stored_tensors(weights.paths), weights.aliases
    origins = dict(
        part for x in stored for part in _parts_of(x, aliases.get(x.name, x.name) in needed)
    )
    for name in origins.keys() & aliases.keys():
        if aliases[name] not in origins:
            origins[aliases[name]] = origins.pop(name)
    for name in list(origins):
        # A model that was saved without its head has no prefix. One that was saved without its
        # vision tower may still have the prefix that set the text model apart.
        for other in (f"model.{name}", name.replace("model.language_model.", "model.")):
            if other in needed and other not in origins and name in origins:
                origins[other] = origins.pop(name)
    for name, origin in origins.items():
        # Qwen3-VL-MoE's experts are stored either way round, which only their shape tells.
        shape = needed.get(name, origin.shape)
        if (
            ".experts." in name
            and len(shape) == 3
            and shape != origin.shape == (shape[0], shape[2], shape[1])
        ):
            origins[name] = replace(origin, shape=shape, is_transposed=True)
    tied = [embedding_name(model), output_name(model)] if weights.is_tied else []
    if present := [origins[name] for name in tied if name in origins]:
        origins |= dict.fromkeys(tied, present[0])
    if weights.adapter:
        _apply(_renamed(read_adapter(Path(weights.adapter)), aliases), origins, tied)
    return origins


def read_tensor(origin: TensorOrigin, rows: slice = ALL, columns: slice = ALL) -> "Tensor":
    """Read these rows of a tensor, and these columns if it is a matrix."""
    if not origin.shape:
        return read_stored(origin.stored)
    if origin.is_transposed:
        return read_stored(origin.stored, rows).mT[:, columns]
    start, stop, _ = rows.indices(origin.shape[0])
    within = (slice(origin.first_row + start, origin.first_row + stop), columns)
    expert = () if origin.expert is None else (origin.expert,)
    tensor = read_stored(origin.stored, *expert, *within[: len(origin.shape)])
    if (factors := origin.factors) is None:
        return tensor
    a, b = read_stored(factors.a).float(), read_stored(factors.b).float()
    left, right = (a.T, b.T) if factors.is_embedding else (b, a)
    return tensor.float().addmm(left[rows], right[:, columns], alpha=factors.scale)


def read_stored(stored: StoredTensor, *index: int | slice) -> "Tensor":
    with safe_open(stored.file, framework="pt") as file:
        return file.get_slice(stored.name)[index] if index else file.get_tensor(stored.name)


def read_model(weights: StoredWeights, model: Architecture) -> Iterator[tuple[str, "Tensor"]]:
    """Yield each of the model's tensors, whole."""
    origins = find_tensors(weights, model)
    for name in tensor_shapes(model):
        yield name, read_tensor(origins[name])


def are_equal(first: TensorOrigin, second: TensorOrigin) -> bool:
    """Compare two tensors' values, a few rows at a time."""
    if first == second or first.shape != second.shape:
        return first == second
    blocks = (slice(row, row + COMPARED_ROWS) for row in range(0, first.shape[0], COMPARED_ROWS))
    return all(read_tensor(first, x).float().equal(read_tensor(second, x).float()) for x in blocks)


def _parts_of(stored: StoredTensor, is_whole: bool) -> Iterator[tuple[str, TensorOrigin]]:
    """transformers 5 holds a layer's experts in two tensors, where the model has three for each."""
    fused = re.fullmatch(r"(.+\.experts)\.(gate_up_proj|down_proj)", stored.name)
    parts = FUSED_EXPERTS[fused[2]] if fused else ()
    if is_whole or not fused or len(stored.shape) != 3 or stored.shape[1] % len(parts):
        yield stored.name, TensorOrigin(stored, stored.shape)
        return
    shape = (stored.shape[1] // len(parts), stored.shape[2])
    for expert in range(stored.shape[0]):
        for place, part in enumerate(parts):
            origin = TensorOrigin(stored, shape, expert, first_row=place * shape[0])
            yield f"{fused[1]}.{expert}.{part}.weight", origin


def _renamed(adapter: PeftAdapter, aliases: dict[str, str]) -> PeftAdapter:
    def rename(by_name: dict[str, Any]) -> Any:
        return {aliases.get(name, name): value for name, value in by_name.items()}

    return replace(
        adapter,
        overwritten=rename(adapter.overwritten),
        saved=rename(adapter.saved),
        factors=rename(adapter.factors),
    )


def _apply(adapter: PeftAdapter, origins: dict[str, TensorOrigin], tied: list[str]) -> None:
    """Change the origins as PEFT changes the model. Of two tied tensors it loads the head last."""
    changed = {*adapter.overwritten, *adapter.saved, *adapter.factors} & set(tied)
    if adapter.options.get("ensure_weight_tying") and len(changed) == 1:
        problem = f"has ensure_weight_tying, but of the tied tensors only {changed.pop()}"
        raise refusal(adapter.folder, problem)
    for name in sorted(adapter.overwritten, key=lambda name: name in tied[1:]):
        stored = adapter.overwritten[name]
        for target in tied if name in tied else [name]:
            origins[target] = TensorOrigin(stored, stored.shape)
    for name, stored in adapter.saved.items():
        origins[name] = TensorOrigin(stored, stored.shape)
    for name, factors in adapter.factors.items():
        if name not in origins or origins[name].shape != factors.shape:
            problem = f"has {factors.a.name}, and its base has no {name} of shape {factors.shape}"
            raise refusal(adapter.folder, problem)
        origins[name] = replace(origins[name], factors=factors)
