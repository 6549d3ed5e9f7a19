"""This module computes multi-head latent attention, with the heads split among the ranks.

Megatron's own module takes a token's place in the pack for its position, so it could share no
prefix.
"""

import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule
from torch import Tensor

from asyncrl.learner.attention import (
    PackedAttention,
    RMSNorm,
    run_core,
    split_by_columns,
    split_by_rows,
)
from asyncrl.learner.options import LayeredConfig
from asyncrl.models.family import LatentShape

NORM_EPS = 1e-6  # transformers gives the latent norms this, whatever the config says


class LatentAttention(MegatronModule):
    """This module stands in a layer in the place of Megatron's self-attention."""

    def __init__(self, config: LayeredConfig, shape: LatentShape, **_: Any) -> None:
        super().__init__(config)
        self.shape, self.plain_size = shape, config.kv_channels - shape.rotary_size
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, shape.key_value_rank
        if shape.query_rank:
            self.query_down = _narrowing(config, shape.query_rank)
            self.query_norm = RMSNorm(config, shape.query_rank, NORM_EPS)
        self.query_up = split_by_rows(
            config, shape.query_rank or hidden, heads * config.kv_channels
        )
        self.key_value_down = _narrowing(config, rank + shape.rotary_size)
        self.key_value_norm = RMSNorm(config, rank, NORM_EPS)
        self.key_value_up = split_by_rows(
            config, rank, heads * (self.plain_size + shape.value_size)
        )
        self.core_attention = PackedAttention(config)
        self.linear_proj = split_by_columns(config, heads * shape.value_size, hidden)

    def forward(
        self, hidden: Tensor, rotary_pos_emb: Tensor, packed_seq_params: Any, **_: Any
    ) -> tuple[Tensor, None]:
        shape = self.shape
        narrow = self.query_norm(self.query_down(hidden)) if shape.query_rank else hidden
        query = self.query_up(narrow)[0].unflatten(-1, (-1, self.config.kv_channels))
        latent, rotary_key = self.key_value_down(hidden).tensor_split([shape.key_value_rank], -1)
        key_value = self.key_value_up(self.key_value_norm(latent))[0]
        key_value = key_value.unflatten(-1, (-1, self.plain_size + shape.value_size))
        # All heads share this part of the key. Either call sums the ranks' gradients for it.
        if self.config.sequence_parallel:
            rotary_key = tensor_parallel.gather_from_sequence_parallel_region(rotary_key)
        else:
            rotary_key = tensor_parallel.copy_to_tensor_model_parallel_region(rotary_key)
        core = functools.partial(self._attend, packed_seq_params, rotary_pos_emb)
        return self.linear_proj(run_core(self.config, core, query, key_value, rotary_key))

    def _attend(
        self, pack: Any, angles: Tensor, query: Tensor, key_value: Tensor, rotary_key: Tensor
    ) -> Tensor:
        plain_query, rotary_query = query.tensor_split([self.plain_size], dim=-1)
        plain_key, value = key_value.tensor_split([self.plain_size], dim=-1)
        rotary_key = self._rotate(rotary_key.unsqueeze(2), angles).expand_as(rotary_query)
        # The rotated part goes first, which is where `PackedAttention` applies the rope's gain.
        query = torch.cat([self._rotate(rotary_query, angles), plain_query], dim=-1)
        key = torch.cat([rotary_key, plain_key], dim=-1)
        # The flash kernel takes only values that are as wide as the keys.
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - self.shape.value_size))
        output = self.core_attention(query, key, value, None, packed_seq_params=pack)
        return output.view(value.shape)[..., : self.shape.value_size].flatten(2).contiguous()

    def _rotate(self, heads: Tensor, angles: Tensor) -> Tensor:
        angles = angles[..., : self.shape.rotary_size // 2]
        cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        x, y = (
            (heads[..., ::2], heads[..., 1::2]) if self.shape.is_interleaved else heads.chunk(2, -1)
        )
        return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)


def _narrowing(config: LayeredConfig, outputs: int) -> torch.nn.Linear:
    """Every rank holds this layer whole. Under sequence parallelism each sees its own tokens."""
    linear = torch.nn.Linear(config.hidden_size, outputs, bias=False, dtype=config.params_dtype)
    vars(linear.weight)["sequence_parallel"] = config.sequence_parallel
    return linear
