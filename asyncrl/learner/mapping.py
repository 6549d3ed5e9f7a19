"""Between Megatron's fused, sharded parameters and Hugging Face's tensors."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors import safe_open
from torch import Tensor

from asyncrl.learner.model import Policy
from asyncrl.models.architecture import Architecture
from asyncrl.models.folder import StoredTensor, stored_tensors

Split = Literal["none", "rows", "columns"]
EMBEDDING = "model.embed_tokens.weight"

# A module in a layer: how tensor parallelism splits it, and the modules that it fuses.
LAYER_MODULES: dict[str, tuple[Split, list[str]]] = {
    "input_layernorm": ("none", ["input_layernorm"]),
    "pre_mlp_layernorm": ("none", ["post_attention_layernorm"]),
    "self_attention.q_layernorm": ("none", ["self_attn.q_norm"]),
    "self_attention.k_layernorm": ("none", ["self_attn.k_norm"]),
    "self_attention.linear_qkv": ("rows", [f"self_attn.{part}_proj" for part in "qkv"]),
    "self_attention.linear_proj": ("columns", ["self_attn.o_proj"]),
    "mlp.linear_fc1": ("rows", ["mlp.gate_proj", "mlp.up_proj"]),
    "mlp.linear_fc2": ("columns", ["mlp.down_proj"]),
}


@dataclass(frozen=True)
class Rule:
    split: Split
    names: list[str]


@torch.no_grad()
def load_weights(policy: Policy, model: Architecture, folder: Path) -> None:
    """Each rank reads only its own shards."""
    stored = stored_tensors(folder)
    for name, parameter in policy.named_parameters():
        rule = _rule(policy, model, name)
        for hf_name, view in zip(rule.names, _views(parameter, rule, model), strict=True):
            view.copy_(_read_shard(stored[hf_name], hf_name, rule.split).reshape(view.shape))


@torch.no_grad()
def export_weights(
    policy: Policy, model: Architecture, take: Callable[[Tensor], Tensor] = Tensor.detach
) -> Iterator[tuple[str, Tensor]]:
    """This stage's whole tensors, one at a time. All of its tensor-parallel ranks must iterate."""
    for name, parameter in policy.named_parameters():
        if name == "output_layer.weight" and model.tied_embeddings:
            continue  # the first stage has it too
        rule = _rule(policy, model, name)
        for hf_name, view in zip(rule.names, _views(take(parameter), rule, model), strict=True):
            yield hf_name, _gather(view.reshape(-1, *parameter.shape[1:]), rule.split)


def _rule(policy: Policy, model: Architecture, name: str) -> Rule:
    if name == "embedding.word_embeddings.weight":
        return Rule("rows", [EMBEDDING])
    if name == "output_layer.weight":
        return Rule("rows", [EMBEDDING if model.tied_embeddings else "lm_head.weight"])
    if name == "decoder.final_layernorm.weight":
        return Rule("none", ["model.norm.weight"])
    match = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)\.(weight|bias)", name)
    assert match, name
    layer = policy.decoder.layers[int(match[1])].layer_number - 1  # counted over all stages
    split, modules = LAYER_MODULES[match[2]]
    return Rule(split, [f"model.layers.{layer}.{module}.{match[3]}" for module in modules])


def _views(shard: Tensor, rule: Rule, model: Architecture) -> tuple[Tensor, ...]:
    """The parts of a fused shard, in the order of the rule's names, without copying."""
    if len(rule.names) != 3:
        return shard.chunk(len(rule.names))
    # Attention is fused by key head: the queries that share it, then its key, then its value.
    sizes = [model.heads // model.kv_heads * model.head_size, model.head_size, model.head_size]
    return shard.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)


def _read_shard(stored: StoredTensor, name: str, split: Split) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    with safe_open(stored.file, framework="pt") as file:
        if split == "none":
            return file.get_tensor(name)
        size = stored.shape[0 if split == "rows" else 1] // group.size()
        ours = slice(group.rank() * size, (group.rank() + 1) * size)
        return file.get_slice(name)[ours] if split == "rows" else file.get_slice(name)[:, ours]


def _gather(shard: Tensor, split: Split) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    if split == "none" or group.size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard.contiguous(), group=group)
    return torch.cat(shards, dim=0 if split == "rows" else 1)
