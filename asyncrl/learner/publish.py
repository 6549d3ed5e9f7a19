"""The model under Hugging Face names: as buckets for the replicas, and as a folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors.torch import save

from asyncrl.learner.mapping import export_weights
from asyncrl.learner.model import Policy
from asyncrl.models.architecture import Architecture
from asyncrl.models.folder import complete_folder
from asyncrl.store.files import replace_folder, sync

FILE_BUCKET_BYTES = 2 * 2**30


def speaks_for_stage() -> bool:
    """True on one rank of each pipeline stage."""
    is_first_copy = parallel_state.get_data_parallel_rank() == 0
    return is_first_copy and parallel_state.get_tensor_model_parallel_rank() == 0


def buckets(
    policy: Policy, model: Architecture, dtype: str, size: int = FILE_BUCKET_BYTES
) -> Iterator[bytes]:
    """This stage's weights as safetensors files. All ranks iterate, and one a stage gets them."""
    if parallel_state.get_data_parallel_rank() != 0:
        return
    bucket, filled = {}, 0
    for name, tensor in export_weights(policy, model):
        if not speaks_for_stage():
            continue
        # Copied, because safetensors refuses views of one fused parameter.
        bucket[name] = tensor.to("cpu", getattr(torch, dtype), copy=True)
        filled += bucket[name].nbytes
        if filled >= size:
            yield save(bucket, metadata={"format": "pt"})
            bucket, filled = {}, 0
    if bucket:
        yield save(bucket, metadata={"format": "pt"})


def write_model(
    files: Iterable[bytes], dtype: str, model_files: Path, draft: Path, target: Path
) -> None:
    """Every rank calls this, with the buckets that it has."""
    draft.mkdir(exist_ok=True)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    for index, content in enumerate(files):
        file = draft / f"model-{stage:02d}-{index:03d}.safetensors"
        file.write_bytes(content)
        sync(file)
    dist.barrier()
    if dist.get_rank() == 0:
        complete_folder(draft, model_files, dtype)
        replace_folder(draft, target)
