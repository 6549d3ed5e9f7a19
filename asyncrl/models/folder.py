"""This module reads a Hugging Face folder's safetensors files by their headers alone."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    """This record says which file holds a tensor, and in what shape."""

    file: Path
    shape: tuple[int, ...]


def weight_files(folder: Path) -> list[Path]:
    """List the files that the folder's index names, or else all its safetensors files."""
    if (folder / INDEX).exists():
        names = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    return sorted(folder.glob("*.safetensors"))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = {}
    for file in weight_files(folder):
        with safe_open(file, framework="numpy") as opened:
            names = opened.keys()
            for name in names:
                tensors[name] = StoredTensor(file, tuple(opened.get_slice(name).get_shape()))
    return tensors


def complete_folder(folder: Path, model_files: Path, dtype: str) -> None:
    """Add index, config and tokenizer to a folder of weights, so that transformers loads it."""
    stored = stored_tensors(folder)
    parameters = sum(math.prod(tensor.shape) for tensor in stored.values())
    index = {
        "metadata": {"total_size": parameters * (4 if dtype == "float32" else 2)},
        "weight_map": {name: tensor.file.name for name, tensor in stored.items()},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    shutil.copytree(model_files, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype}, indent=2))
