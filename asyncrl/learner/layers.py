"""This module builds each layer from Megatron's torch modules, or from Transformer Engine's."""

from dataclasses import dataclass
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from asyncrl.learner.attention import GatedAttention, PackedAttention, RMSNorm
from asyncrl.learner.latent_attention import LatentAttention
from asyncrl.learner.linear_attention import LinearAttention
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.options import LayeredConfig

INPUT_NORM_IN_CHECKPOINTS = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}


@dataclass
class PackParams(PackedSeqParams):
    """This carries a micro-batch to each layer. Megatron ignores it, since it names no format."""

    batch: MicroBatch | None = None


def layers_of_stage(config: TransformerConfig) -> range:
    """Return the indices, in the whole model, of the layers that this pipeline stage holds."""
    first = get_transformer_layer_offset(config)
    return range(first, first + get_num_layers_to_build(config))


def block_spec(config: LayeredConfig) -> TransformerBlockSubmodules:
    """Choose the modules for each of this stage's layers, by that layer's own options."""
    layers = [_layer(config.get_config_for_layer(index + 1)) for index in layers_of_stage(config)]
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm)


def _layer(config: LayeredConfig) -> Any:
    if config.transformer_impl == "transformer_engine":
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            config.num_moe_experts, config.moe_grouped_gemm, config.qk_layernorm
        )
    else:
        layer = _torch_layer(config)
    parts, described = layer.submodules, config.described
    if shape := described.latent or described.linear:
        # These two consist of torch's modules, also in a layer that is Transformer Engine's.
        module = LatentAttention if described.latent else LinearAttention
        parts.self_attention = ModuleSpec(module, params={"shape": shape})
        parts.input_layernorm = RMSNorm
        parts.sharded_state_dict_keys_map |= INPUT_NORM_IN_CHECKPOINTS
        return layer
    if described.gates_attention:
        parts.self_attention.module = GatedAttention
    # Transformer Engine's own attention takes whole sequences, and so could share no prefix.
    parts.self_attention.submodules.core_attention = PackedAttention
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
