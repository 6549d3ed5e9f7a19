"""This module builds each layer from Megatron's torch modules, or from Transformer Engine's."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.options import LayeredConfig
from asyncrl.models.packing.attention import packed_attention


@dataclass
class PackParams(PackedSeqParams):
    """This carries a micro-batch to each layer. Megatron ignores it, since it names no format."""

    batch: MicroBatch | None = None


class PackedAttention(torch.nn.Module):
    """This module attends within a pack, in the place of Megatron's own core attention."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.scale = config.softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
    ) -> Tensor:
        group = parallel_state.get_context_parallel_group()
        if group.size() > 1:  # keys and values have few heads, so every rank can hold them all
            both = torch.stack([key, value], dim=1)
            both = tensor_parallel.gather_from_sequence_parallel_region(both, group=group)
            key, value = both.unbind(dim=1)
        layout = options["packed_seq_params"].batch.layout
        output = packed_attention(query[:, 0], key[:, 0], value[:, 0], layout, self.scale)
        return output.flatten(1).unsqueeze(1)


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, which needs only this flag."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


def layers_of_stage(config: TransformerConfig) -> range:
    """Return the indices, in the whole model, of the layers that this pipeline stage holds."""
    first = get_transformer_layer_offset(config)
    return range(first, first + get_num_layers_to_build(config))


def block_spec(config: LayeredConfig) -> TransformerBlockSubmodules:
    """Choose the modules for each of this stage's layers, by that layer's own options."""
    layers = [_layer(config.get_config_for_layer(index + 1)) for index in layers_of_stage(config)]
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm)


def _layer(config: TransformerConfig) -> Any:
    if config.transformer_impl == "transformer_engine":
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            config.num_moe_experts, config.moe_grouped_gemm, config.qk_layernorm
        )
    else:
        layer = _torch_layer(config)
    # Transformer Engine's own attention takes whole sequences, and so could share no prefix.
    layer.submodules.self_attention.submodules.core_attention = PackedAttention
    return layer


def _torch_layer(config: TransformerConfig) -> Any:
    layer = gpt_layer_specs.get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    layer.submodules.input_layernorm = RMSNorm
    layer.submodules.pre_mlp_layernorm = RMSNorm
    if config.qk_layernorm:
        attention = layer.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return layer
