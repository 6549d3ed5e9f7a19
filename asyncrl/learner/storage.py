"""This module writes and reads pieces and counters in Megatron's `torch_dist` format."""

import dataclasses
import io
import warnings
from collections import defaultdict
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from asyncrl.errors import RunError
from asyncrl.learner.disk import Progress, create_file, ignore_progress, write_file
from asyncrl.learner.pieces import Piece, canonical
from asyncrl.records.checksums import (
    COUNTERS_FILE,
    COUNTERS_KEY,
    MANIFEST,
    Checksum,
    checksum_of,
    encode_manifest,
)

MEGATRON_CONFIG = "metadata.json"
# Megatron pickles these classes among an offloading optimizer's settings, which nothing reads.
UNUSED_CLASSES = [
    "torch.optim.adam.Adam",
    "torch.optim.adamw.AdamW",
    "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam",
    "apex.optimizers.fused_adam.FusedAdam",
]


def write(
    folder: Path,
    pieces: list[Piece],
    counters: dict[str, Any],
    group: dist.ProcessGroup,
    on_progress: Progress = ignore_progress,
) -> None:
    """Write a checkpoint. All ranks call this, and their pieces must fill each tensor."""
    writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files = _WatchedFiles(on_progress)
    try:
        dcp.save({}, storage_writer=writer, planner=_Writing(pieces), process_group=group)
    except dcp.CheckpointException as failure:
        raise _cause_of(failure) from None
    of_ranks: list[Any] = [None] * group.size()
    dist.all_gather_object(of_ranks, files.checksums, group=group)
    if group.rank() == 0:
        checksums = {name: entry for theirs in of_ranks for name, entry in theirs.items()}
        content = io.BytesIO()  # torch's own file writer would not report a full disk as such
        torch.save(counters, content)
        checksums[COUNTERS_FILE] = write_file(
            folder / COUNTERS_FILE, content.getvalue(), on_progress
        )
        save_config(CheckpointingConfig("torch_dist", 1), str(folder))
        checksums[MEGATRON_CONFIG] = checksum_of(folder / MEGATRON_CONFIG)
        write_file(folder / MANIFEST, encode_manifest(checksums), on_progress)


def read(folder: Path, pieces: list[Piece]) -> None:
    """Fill the pieces in place. Each rank reads only the stored boxes that touch its own."""
    _load(folder, _Reading(pieces))


def read_counters(folder: Path) -> dict[str, Any]:
    """Read the count of updates and the loss scale, wherever the writer has put them."""
    with torch.serialization.safe_globals([(object, name) for name in UNUSED_CLASSES]):
        if (folder / COUNTERS_FILE).exists():
            return torch.load(folder / COUNTERS_FILE, map_location="cpu", weights_only=True)
        reading = _ReadingCounters()
        _load(folder, reading)
        return reading.counters


def _load(folder: Path, reading: dcp.LoadPlanner) -> None:
    # torch warns when ranks load without talking to each other, which is what we want here.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = {COUNTERS_KEY: io.BytesIO()}
    try:
        dcp.load(state, storage_reader=dcp.FileSystemReader(folder), planner=reading, no_dist=True)
    except dcp.CheckpointException as failure:
        raise _cause_of(failure) from None


def _cause_of(failure: dcp.CheckpointException) -> BaseException:
    return next(iter(failure.failures.values()))[0]


def _chunk_of(piece: Piece) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(piece.offsets, piece.data.shape)


class _WatchedFiles(FileSystem):
    """torch writes through this file system, which syncs each file and keeps its checksum."""

    def __init__(self, on_progress: Progress) -> None:
        self.checksums: dict[str, Checksum] = {}
        self._on_progress = on_progress

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[io.IOBase, None, None]:
        with create_file(Path(path), self._on_progress) as file:
            yield file
        self.checksums[Path(path).name] = file.checksum()

    def rename(self, path: Any, new_path: Any) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


class _Writing(dcp.DefaultSavePlanner):
    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {metadata.MetadataIndex(x.key, x.offsets): x for x in pieces}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, piece in self._pieces.items():
            properties = metadata.TensorProperties(piece.data.dtype)
            about = planner.TensorWriteData(_chunk_of(piece), properties, piece.whole)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=about))
        return dcp.SavePlan(items)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        """Skip torch's check of each pair of a tensor's boxes, which takes minutes for experts."""
        taken: set[metadata.MetadataIndex] = set()
        plans = []
        for plan in all_plans:  # a box that several ranks offer is written by the first
            items = [item for item in plan.items if item.index not in taken]
            taken.update(item.index for item in items)
            plans.append(dataclasses.replace(plan, items=items))
        plans, described = create_default_global_save_plan(plans)
        tensors: dict[str, Any] = described.state_dict_metadata
        for key, tensor in tensors.items():
            if sum(chunk.sizes.numel() for chunk in tensor.chunks) != tensor.size.numel():
                raise RunError(f"The ranks' pieces of {key} do not add up to the whole tensor.")
        return plans, described

    def resolve_data(self, write_item: planner.WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index].data


class _Reading(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.key].append(piece)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        names, items = {canonical(name): name for name in stored}, []
        for key, pieces in self._pieces.items():
            if key not in names:
                raise RunError(f"The checkpoint has no tensor {key}.")
            tensor = stored[names[key]]
            if pieces[0].is_padded:
                for piece in pieces:
                    piece.data.zero_()
            elif tensor.size != pieces[0].whole:
                shapes = f"{tuple(tensor.size)}, and the model needs {tuple(pieces[0].whole)}"
                raise RunError(f"The checkpoint's {key} has the shape {shapes}.")
            chunks = [_chunk_of(piece) for piece in pieces]
            items += create_read_items_for_chunk_list(names[key], tensor, chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        assert index.index is not None
        return self._pieces[canonical(index.fqn)][index.index].data


class _ReadingCounters(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: planner.ReadItem, value: io.BytesIO) -> None:
        (self.counters,) = torch.load(value, map_location="cpu", weights_only=True)
