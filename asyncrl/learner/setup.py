"""This module gets a process ready to be a Megatron rank. It must not import Megatron early."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from asyncrl.config import Config
from asyncrl.learner import cpu_compat

PATIENCE = timedelta(days=7)


def prepare_megatron(device: str) -> None:
    """Make Megatron usable on the device. Call this before importing the rest of the learner."""
    warnings.filterwarnings("ignore", module=r"megatron\.")  # Megatron warns of optional packages
    if device == "cpu":
        cpu_compat.install()
    from megatron.core.transformer.moe import moe_utils

    # Megatron 0.16 leaves this name undefined if Transformer Engine is missing.
    vars(moe_utils).setdefault("te_general_gemm", None)


def collective_timeout(config: Config) -> timedelta:
    """Return a timeout beyond the driver's deadlines, whose messages say more than its own."""
    return timedelta(seconds=max(config.faults.start_s, config.faults.stall_s) + 60)


def patient_group() -> dist.ProcessGroup:
    """Make a group on the CPU in which ranks can wait for a disk, however slow it is.

    A rank that dies breaks its connections, and a disk that takes nothing is a stall of the run.
    """
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def join_ranks(config: Config, rank: int, rendezvous: str | dist.Store) -> None:
    """Join the learner's process group through `rendezvous`, which is a store or its URL."""
    on_gpu = config.run.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    dist.init_process_group(
        backend="nccl" if on_gpu else "gloo",
        init_method=rendezvous if isinstance(rendezvous, str) else None,
        store=None if isinstance(rendezvous, str) else rendezvous,
        rank=rank,
        world_size=config.learner.ranks,
        timeout=collective_timeout(config),
    )


def form_layout(config: Config) -> None:
    """Create Megatron's process groups for the configured parallelism, and seed the rank."""
    from megatron.core import parallel_state, tensor_parallel

    if config.run.device == "cuda":  # Megatron's option alone does not reach torch's attention
        is_deterministic = bool(config.learner.megatron_args.get("deterministic_mode"))
        torch.use_deterministic_algorithms(is_deterministic)
        if is_deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.learner.tensor_parallel,
        pipeline_model_parallel_size=config.learner.pipeline_parallel,
        context_parallel_size=config.learner.context_parallel,
        expert_model_parallel_size=config.learner.expert_parallel,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=collective_timeout(config) / timedelta(minutes=1),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(config.run.seed)


def from_all_ranks(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Return the value that each rank of the group passed. The default group has all ranks."""
    by_rank = [None] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, value, group=group)
    return by_rank


def sum_over_ranks(own: Mapping[str, float]) -> Counter[str]:
    """Add up the figures that all ranks passed, by their names."""
    sums: Counter[str] = Counter()
    for part in from_all_ranks(dict(own)):
        sums.update(part)
    return sums


def counts_for_its_copy() -> bool:
    """Return True on one of the ranks of a stage that have the same micro-batches."""
    from megatron.core import parallel_state

    return not (
        parallel_state.get_tensor_model_parallel_rank()
        or parallel_state.get_context_parallel_rank()
    )
