"""This module maps Megatron's fused, sharded tensors to Hugging Face's, and back."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from asyncrl.learner.lora import ADAPTER
from asyncrl.learner.model import Policy
from asyncrl.learner.names import unfuse
from asyncrl.models.family import OUTPUT, Split, TensorRule
from asyncrl.models.folder import StoredWeights, weight_files, weights_in
from asyncrl.models.tensors import TensorOrigin, find_tensors, read_tensor


@dataclass(frozen=True)
class Share:
    """This record names the Hugging Face tensors that one rank exports."""

    own: set[str]
    gathered: set[str]  # also names the tensors whose shard the rank only hands to another rank


@torch.no_grad()
def load_weights(policy: Policy, weights: StoredWeights | Path) -> None:
    """Fill the parameters and buffers from files. Each rank reads only its own shards.

    A path stands for a folder that has no adapter, and is tied as the architecture says.
    """
    model = policy.architecture
    if isinstance(weights, Path):
        weights = weights_in(weights, weight_files(weights), model.tied_embeddings)
    origins = find_tensors(weights, model)
    for _, tensor, rule in policy.model_tensors():
        for hf_name, view in zip(rule.shapes, unfuse(tensor, rule), strict=True):
            shard = _read_shard(origins[hf_name], rule.split)
            if rule.split == "vocabulary":
                view = view.zero_()[: len(shard)]
            view.copy_(shard.reshape(view.shape))


@torch.no_grad()
def export_weights(
    policy: Policy,
    take: Callable[[Tensor], Tensor] = Tensor.detach,
    share: Share | None = None,
    merges_adapters: bool = True,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the whole tensors of this rank's share. All ranks iterate, and one gets each tensor.

    `take` chooses what is exported of a parameter. A buffer is always exported as it is.
    """
    model, share = policy.architecture, share or share_of(policy, among_all=False)
    for name, tensor, rule in _exported(policy):
        if share.gathered.isdisjoint(rule.shapes):
            continue
        shard = tensor if rule.is_buffer else take(tensor)
        owner, _, kind = name.rpartition(".")
        adapter = getattr(policy.get_submodule(owner), ADAPTER, None)
        if adapter and kind == "weight" and merges_adapters:
            shard = adapter.merged_into(shard)
        for hf_name, view in zip(rule.shapes, unfuse(shard, rule), strict=True):
            if hf_name not in share.gathered:
                continue
            if not rule.views:
                view = view.reshape(-1, *tensor.shape[1:])
            whole = _gather(view, rule.split)
            if hf_name in share.own:
                yield hf_name, whole[: model.vocab_size] if rule.split == "vocabulary" else whole


def share_of(policy: Policy, among_all: bool) -> Share:
    """Deal the stage's tensors among the ranks that can get them, or give all to the first."""
    dense, experts = dict[str, int](), dict[str, int]()
    for _, _, rule in _exported(policy):
        sizes = {name: math.prod(shape) for name, shape in rule.shapes.items()}
        (experts if rule.split == "experts" else dense).update(sizes)
    shards = parallel_state.get_tensor_model_parallel_group()
    copies = parallel_state.get_data_parallel_group(with_context_parallel=True)
    owners = _deal(dense, copies.size() * shards.size() if among_all else 1)
    gathered = {name for name, owner in owners.items() if owner // shards.size() == copies.rank()}
    own = {name for name in gathered if owners[name] % shards.size() == shards.rank()}
    if experts:
        holders = parallel_state.get_expert_data_parallel_group()
        owners = _deal(experts, holders.size() if among_all else 1)
        own |= {name for name, owner in owners.items() if owner == holders.rank()}
    return Share(own, gathered | own)


def speaks_for_stage() -> bool:
    """Return True on one rank of each pipeline stage."""
    is_first_copy = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    return is_first_copy and parallel_state.get_tensor_model_parallel_rank() == 0


def _exported(policy: Policy) -> Iterator[tuple[str, Tensor, TensorRule]]:
    """Leave out a tied output layer, which the first stage has as its embedding."""
    is_tied = policy.architecture.tied_embeddings
    return (entry for entry in policy.model_tensors() if not (is_tied and entry[0] == OUTPUT))


def _deal(sizes: dict[str, int], ranks: int) -> dict[str, int]:
    """Give each tensor, from the largest down, to the rank that has the least so far."""
    loads, owners = [0] * ranks, {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners


def _read_shard(origin: TensorOrigin, split: Split) -> Tensor:
    if split in ("none", "experts"):
        return read_tensor(origin)
    group = parallel_state.get_tensor_model_parallel_group()
    total = origin.shape[1 if split == "columns" else 0]
    size = -(-total // group.size())
    ours = slice(group.rank() * size, min((group.rank() + 1) * size, total))
    return read_tensor(origin, columns=ours) if split == "columns" else read_tensor(origin, ours)


def _gather(shard: Tensor, split: Split) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    if split in ("none", "experts") or group.size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard.contiguous(), group=group)
    return torch.cat(shards, dim=1 if split == "columns" else 0)
