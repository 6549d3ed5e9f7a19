"""This module maps Megatron's fused, sharded tensors to Hugging Face's, and back."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors import safe_open
from torch import Tensor

from asyncrl.learner.lora import ADAPTER
from asyncrl.learner.model import Policy
from asyncrl.learner.names import unfuse
from asyncrl.models.architecture import Architecture
from asyncrl.models.family import OUTPUT, Split
from asyncrl.models.folder import StoredTensor, stored_tensors


@torch.no_grad()
def load_weights(policy: Policy, folder: Path) -> None:
    """Fill the parameters and buffers from a folder. Each rank reads only its own shards."""
    stored = stored_tensors(folder)
    for _, tensor, rule in policy.model_tensors():
        for hf_name, view in zip(rule.shapes, unfuse(tensor, rule), strict=True):
            shard = _read_shard(stored[hf_name], hf_name, rule.split)
            if rule.split == "vocabulary":
                view = view.zero_()[: len(shard)]
            view.copy_(shard.reshape(view.shape))


@torch.no_grad()
def export_weights(
    policy: Policy, take: Callable[[Tensor], Tensor] = Tensor.detach
) -> Iterator[tuple[str, Tensor]]:
    """Yield whole tensors, with any adapter merged. All ranks iterate, and one gets each tensor.

    `take` chooses what is exported of a parameter. A buffer is always exported as it is.
    """
    model = policy.architecture
    for name, tensor, rule in policy.model_tensors():
        if name == OUTPUT and model.tied_embeddings:
            continue  # the first stage has it too
        is_expert = rule.split == "experts"
        if not (speaks_for_experts(model) if is_expert else _is_first_copy()):
            continue
        shard = tensor if rule.is_buffer else take(tensor)
        owner, _, kind = name.rpartition(".")
        if kind == "weight" and (adapter := getattr(policy.get_submodule(owner), ADAPTER, None)):
            shard = adapter.merged_into(shard)
        for hf_name, view in zip(rule.shapes, unfuse(shard, rule), strict=True):
            whole = _gather(view.reshape(-1, *tensor.shape[1:]), rule.split)
            if is_expert or speaks_for_stage():
                yield hf_name, whole[: model.vocab_size] if rule.split == "vocabulary" else whole


def has_weights_to_publish(policy: Policy) -> bool:
    """Say whether `export_weights` gives this rank anything. A stage may have no experts."""
    holds_experts = any(rule.split == "experts" for rule in policy.rules.values())
    return speaks_for_stage() or (holds_experts and speaks_for_experts(policy.architecture))


def speaks_for_stage() -> bool:
    """Return True on one rank of each pipeline stage."""
    return _is_first_copy() and parallel_state.get_tensor_model_parallel_rank() == 0


def speaks_for_experts(model: Architecture) -> bool:
    """Return True on one of the ranks that hold the same experts."""
    return model.experts > 0 and parallel_state.get_expert_data_parallel_rank() == 0


def _is_first_copy() -> bool:
    return parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0


def _read_shard(stored: StoredTensor, name: str, split: Split) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    with safe_open(stored.file, framework="pt") as file:
        if split in ("none", "experts"):
            return file.get_tensor(name)
        total = stored.shape[1 if split == "columns" else 0]
        size = -(-total // group.size())
        ours = slice(group.rank() * size, min((group.rank() + 1) * size, total))
        return file.get_slice(name)[:, ours] if split == "columns" else file.get_slice(name)[ours]


def _gather(shard: Tensor, split: Split) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    if split in ("none", "experts") or group.size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard.contiguous(), group=group)
    return torch.cat(shards, dim=1 if split == "columns" else 0)
