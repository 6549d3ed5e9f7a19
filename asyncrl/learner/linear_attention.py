"""This module computes gated linear attention over a pack, with the heads split among the ranks.

Megatron's own module needs the package fla, and cannot go on from a shared prefix's state.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import silu, softplus

from asyncrl.learner.attention import run_core, split_by_columns, split_by_rows
from asyncrl.learner.options import LayeredConfig
from asyncrl.models.family import LinearShape
from asyncrl.models.packing.recurrent import Branches, causal_convolution, scan

SPLIT_PARAMETERS = ("convolution", "log_rate", "step_bias")


class LinearAttention(MegatronModule):
    """This module stands in a layer in the place of Megatron's self-attention."""

    def __init__(self, config: LayeredConfig, shape: LinearShape, **_: Any) -> None:
        super().__init__(config)
        self.shape, self.tp_group = shape, parallel_state.get_tensor_model_parallel_group()
        hidden, channels, heads = config.hidden_size, sum(shape.channels), shape.value_heads
        self.linear_inputs = split_by_rows(config, hidden, channels)
        # Each head has gates for its output, and then one each for writing and for forgetting.
        self.linear_gates = split_by_rows(config, hidden, heads * (shape.value_size + 2))
        self.convolution = self._shard(config.params_dtype, channels, 1, shape.kernel_size)
        self.log_rate = self._shard(torch.float32, heads)
        self.step_bias = self._shard(config.params_dtype, heads)
        self.norm_weight = torch.nn.Parameter(torch.ones(shape.value_size))
        self.linear_proj = split_by_columns(config, heads * shape.value_size, hidden)

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        core = functools.partial(self._mix, packed_seq_params.batch.branches)
        inputs, gates = self.linear_inputs(hidden)[0], self.linear_gates(hidden)[0]
        return self.linear_proj(run_core(self.config, core, inputs, gates))

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Megatron would take the module's own parameters to be the same on every rank."""
        shards = make_sharded_tensors_for_checkpoint(
            {name: getattr(self, name) for name in SPLIT_PARAMETERS},
            prefix,
            dict.fromkeys(SPLIT_PARAMETERS, 0),
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | shards

    def _shard(self, dtype: torch.dtype, rows: int, *rest: int) -> torch.nn.Parameter:
        shard = torch.nn.Parameter(torch.zeros(rows // self.tp_group.size(), *rest, dtype=dtype))
        vars(shard).update(tensor_model_parallel=True, partition_dim=0)
        return shard

    def _mix(self, branches: Branches, inputs: Tensor, gates: Tensor) -> Tensor:
        size = self.shape.value_size
        gates = gates.view(1, len(gates), -1, size + 2)
        output_gate, writing, forgetting = gates[..., :size], gates[..., -2], gates[..., -1]
        log_decay = -self.log_rate.exp() * softplus(forgetting.float() + self.step_bias)
        convolved = silu(causal_convolution(inputs[:, 0], self.convolution[:, 0], branches))
        heads = self._own_heads(convolved)
        output = scan(_delta_rule, [*heads, log_decay, writing.sigmoid()], branches)
        # All heads share the norm's weight, so the ranks' gradients for it are summed.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight)
        output = torch.rms_norm(output.float(), [size], weight, self.config.layernorm_epsilon)
        return (output * silu(output_gate.float())).to(inputs.dtype).reshape(len(inputs), 1, -1)

    def _own_heads(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Trade this rank's run of the channels for its heads' queries, keys and values."""
        shape, group = self.shape, self.tp_group
        if group.size() > 1:
            channels = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(channels)
        parts = channels[None].split(list(shape.channels), dim=-1)
        query, key, value = (part.chunk(group.size(), dim=-1)[group.rank()] for part in parts)
        repeats = shape.value_heads // shape.key_heads
        query, key = (
            x.unflatten(-1, (-1, shape.key_size)).repeat_interleave(repeats, dim=2)
            for x in (query, key)
        )
        return query, key, value.unflatten(-1, (-1, shape.value_size))


def _delta_rule(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """transformers runs fla's kernel if that package is installed, and otherwise plain torch."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    query, key, value, log_decay, strength = inputs
    return torch_chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=strength,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
