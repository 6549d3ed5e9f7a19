"""This module gives out the model under Hugging Face names, as buckets and as a folder."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save

from asyncrl.config import Config
from asyncrl.learner.disk import Progress, ignore_progress, write_file
from asyncrl.learner.lora import adapter_tensors
from asyncrl.learner.mapping import export_weights, speaks_for_stage
from asyncrl.learner.model import Policy
from asyncrl.models.architecture import GENERAL, Architecture, float32_names
from asyncrl.models.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, complete_folder
from asyncrl.models.stacked_adapter import copy_own_tokenizer, stack_adapters
from asyncrl.records.files import replace_folder, sync
from asyncrl.weights.buckets import as_buckets

FILE_BUCKET_BYTES = 2**28  # gathered tensors stay on the device until their bucket is full
METADATA = {"format": "pt"}


def buckets(policy: Policy, dtype: str) -> Iterator[np.ndarray]:
    """Yield safetensors files of the weights that this rank speaks for. All ranks iterate."""
    kept = float32_names(policy.architecture)
    return as_buckets(export_weights(policy), dtype, FILE_BUCKET_BYTES, in_float32=kept)


def write_model(
    files: Iterable[np.ndarray],
    dtype: str,
    model_files: Path,
    draft: Path,
    target: Path,
    group: dist.ProcessGroup | None = None,
    on_progress: Progress = ignore_progress,
) -> None:
    """Write a Hugging Face folder. Every rank calls this, with the buckets that it has.

    The ranks wait for each other's writes in `group`.
    """
    draft.mkdir(exist_ok=True)
    names = (f"model-{dist.get_rank():04d}-{index:03d}.safetensors" for index in itertools.count())
    for content in files:
        write_file(draft / next(names), content.data, on_progress)
        del content  # frees this bucket before the next is made
    dist.barrier(group)
    if dist.get_rank() == 0:
        complete_folder(draft, model_files, dtype)
        for path in [*draft.iterdir(), draft]:
            sync(path)
            on_progress()
        replace_folder(draft, target)
    dist.barrier(group)


def write_adapter(
    policy: Policy,
    config: Config,
    folder: Path,
    group: dist.ProcessGroup | None = None,
    on_progress: Progress = ignore_progress,
    first: Path | None = None,
) -> None:
    """Write the adapter, if there is one, in PEFT's format. Every rank calls this.

    If the folder `first` holds an adapter, the run started from it, and the result includes it.
    """
    if not config.lora.rank:
        return
    folder.mkdir(parents=True, exist_ok=True)
    if speaks_for_stage():
        ours = {
            name: x.detach().to("cpu", copy=True) for name, x in adapter_tensors(policy).items()
        }
        write_file(folder / f"part-{dist.get_rank()}", save(ours), on_progress)
    dist.barrier(group)
    if dist.get_rank() == 0:
        _join_adapter(config, policy.architecture, folder, on_progress, first)
    dist.barrier(group)


def _join_adapter(
    config: Config, model: Architecture, folder: Path, on_progress: Progress, first: Path | None
) -> None:
    """Replace the stages' parts in the folder with PEFT's two files."""
    tensors: dict[str, torch.Tensor] = {}
    for part in folder.glob("part-*"):
        tensors |= load_file(part)
        part.unlink()
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model.path,
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "target_modules": sorted({_target_of(name, model) for name in tensors}),
    }
    if first and (first / ADAPTER_CONFIG).exists():
        options, tensors = stack_adapters(first, tensors, config.lora.alpha / config.lora.rank)
        description |= options
        copy_own_tokenizer(first, folder)
    write_file(folder / ADAPTER_WEIGHTS, save(tensors, METADATA), on_progress)
    text = json.dumps(description, indent=2)
    write_file(folder / ADAPTER_CONFIG, text.encode(), on_progress)


def _target_of(factor: str, model: Architecture) -> str:
    """PEFT would take the bare name of an MLP's projection to mean the routed experts' too."""
    if model.family == GENERAL:  # A vision tower's layers may have the same short names.
        return factor.removeprefix("base_model.model.").rsplit(".", 2)[0]
    *_, parent, module, _, _ = factor.split(".")
    return f"{parent}.{module}" if model.experts and ".mlp." in factor else module
