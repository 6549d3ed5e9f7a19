"""These modules attend within a pack, and hold what every kind of attention has in common."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from asyncrl.learner.options import LayeredConfig
from asyncrl.models.packing.attention import packed_attention


class PackedAttention(torch.nn.Module):
    """This module attends within a pack, in the place of Megatron's own core attention."""

    def __init__(self, config: LayeredConfig, **_: Any) -> None:
        super().__init__()
        self.scale = config.softmax_scale
        self.rotary_size, self.rotary_gain = config.rotary_size, config.rotary_gain

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
    ) -> Tensor:
        if self.rotary_gain != 1:
            rotated, rest = query.tensor_split([self.rotary_size], dim=-1)
            query = torch.cat([rotated * self.rotary_gain, rest], dim=-1)
        group = parallel_state.get_context_parallel_group()
        if group.size() > 1:  # every rank gets all keys and values
            both = torch.stack([key, value], dim=1)
            both = tensor_parallel.gather_from_sequence_parallel_region(both, group=group)
            key, value = both.unbind(dim=1)
        layout = options["packed_seq_params"].batch.layout
        output = packed_attention(query[:, 0], key[:, 0], value[:, 0], layout, self.scale)
        return output.flatten(1).unsqueeze(1)


class GatedAttention(SelfAttention):
    """Checkpoints put each query's gate right after it, where Megatron expects all gates last."""

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        shape = (self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        by_key_head = self.linear_qkv(hidden)[0].unflatten(-1, shape)
        gated, key, value = by_key_head.tensor_split([-2, -1], dim=3)
        query, gate = gated.flatten(2, 3).unflatten(2, (-1, 2)).unbind(dim=3)
        query, key = query.contiguous(), key.squeeze(3).contiguous()
        return self.q_layernorm(query), self.k_layernorm(key), value.squeeze(3), gate


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, and weights that are offsets."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self.is_offset = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_offset:
            return super().forward(x)
        weight = 1 + self.weight.float()  # 16 bits would round a small offset away
        return torch.rms_norm(x.float(), self.normalized_shape, weight, self.eps).to(x.dtype)


def split_by_rows(config: TransformerConfig, inputs: int, outputs: int) -> torch.nn.Module:
    """Make a linear layer that gives each tensor-parallel rank a share of every token's outputs."""
    return tensor_parallel.ColumnParallelLinear(
        inputs, outputs, config=config, init_method=config.init_method, bias=False
    )


def split_by_columns(config: TransformerConfig, inputs: int, outputs: int) -> torch.nn.Module:
    """Make a linear layer that takes such shares, and sums the ranks' results."""
    return tensor_parallel.RowParallelLinear(
        inputs,
        outputs,
        config=config,
        init_method=config.init_method,
        bias=False,
        input_is_parallel=True,
        skip_bias_add=True,
    )


def run_core(config: TransformerConfig, core: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Run the part of attention that mixes tokens, which selective recomputation may repeat."""
    if config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules:
        return tensor_parallel.checkpoint(core, False, *inputs)
    return core(*inputs)
