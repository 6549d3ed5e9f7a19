"""This module reads a Hugging Face folder's safetensors files by their headers alone."""

import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct
from safetensors import safe_open

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
FOR_EXPORT = "for_export"  # In a run's model_files/, this folder holds the source's own files.


@dataclass(frozen=True)
class StoredTensor:
    """This record says which file holds a tensor, under what name, and in what form."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # It is spelled as in the file, such as BF16.


class StoredWeights(Struct, frozen=True):
    """This record says which files hold the weights that a run starts from."""

    folder: str = ""
    files: list[str] = []  # The names are relative to the folder.
    is_tied: bool = False  # Before any adapter, the embedding is also the output matrix.
    adapter: str | None = None  # This folder holds a PEFT adapter to merge into the weights.
    aliases: dict[str, str] = {}  # The files and the adapter may have other names than the model.

    @property
    def paths(self) -> list[Path]:
        return [Path(self.folder, name) for name in self.files]


def weights_in(folder: Path, files: list[Path], is_tied: bool) -> StoredWeights:
    names = [str(file.relative_to(folder)) for file in files]
    return StoredWeights(str(folder), names, is_tied)


def weight_files(folder: Path, named: str | None = None) -> list[Path]:
    """List the files that transformers loads. `named` is the config's `transformers_weights`.

    In a folder where transformers would find none, all safetensors files but an adapter's count.
    """
    chosen = named or next((x for x in (SINGLE_FILE, INDEX) if (folder / x).exists()), None)
    if chosen is None:
        return sorted(set(folder.glob("*.safetensors")) - {folder / ADAPTER_WEIGHTS})
    return _files_in_index(folder, chosen) if chosen.endswith(".json") else [folder / chosen]


def first_release_weight_files(folder: Path) -> list[Path]:
    """List the files that the first release loaded: those of the index, or else all."""
    if (folder / INDEX).exists():
        return _files_in_index(folder, INDEX)
    return sorted(folder.glob("*.safetensors"))


def stored_tensors(files: Iterable[Path]) -> list[StoredTensor]:
    tensors = []
    for file in files:
        with safe_open(file, framework="numpy") as opened:
            names = opened.keys()
            for name in names:
                part = opened.get_slice(name)
                tensors.append(StoredTensor(file, name, tuple(part.get_shape()), part.get_dtype()))
    return tensors


def complete_folder(folder: Path, model_files: Path, dtype: str) -> None:
    """Add index, config and tokenizer to a folder of weights, so that transformers loads it."""
    stored = stored_tensors(weight_files(folder))
    size = sum(math.prod(x.shape) * (4 if x.dtype == "F32" else 2) for x in stored)
    index = {
        "metadata": {"total_size": size},
        "weight_map": {tensor.name: tensor.file.name for tensor in stored},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    own_files = model_files / FOR_EXPORT  # A run of the first release has none.
    shutil.copytree(own_files if own_files.exists() else model_files, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["dtype"]
    (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(keys, dtype), indent=2))


def _files_in_index(folder: Path, index: str) -> list[Path]:
    names = set(json.loads((folder / index).read_text())["weight_map"].values())
    return [folder / name for name in sorted(names)]
