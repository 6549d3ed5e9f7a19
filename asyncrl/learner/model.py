"""Megatron's GPT model, taking packs. This is the one place where the model is built."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor

from asyncrl.learner.logprobs import token_logprobs
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.models.architecture import Architecture
from asyncrl.packing.attention import Layout, packed_attention


@dataclass
class PackParams(PackedSeqParams):
    """Carries our layout to the attention. As its format is not "thd", Megatron ignores it."""

    layout: Layout | None = None


class PackedAttention(torch.nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
    ) -> Tensor:
        layout = options["packed_seq_params"].layout
        output = packed_attention(query.squeeze(1), key.squeeze(1), value.squeeze(1), layout)
        return output.flatten(1).unsqueeze(1)


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, which needs only this flag."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class Policy(GPTModel):
    """One stage of the model. The last returns the log-probabilities of a micro-batch's targets."""

    def __init__(self, config: TransformerConfig, model: Architecture, temperature: float) -> None:
        super().__init__(
            config,
            _block_spec(config),
            vocab_size=model.vocab_size,
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="rope",
            rotary_base=model.rope_theta,
            scatter_embedding_sequence_parallel=False,
        )
        self.pad_token = model.pad_token
        self.temperature = temperature
        _mark_shards(self)

    def forward(self, batch: MicroBatch) -> Tensor:
        # Positions are explicit, since a response goes on from where its shared prompt ends.
        frequencies = self.rotary_pos_emb.inv_freq.to(batch.positions.device)
        angles = torch.outer(batch.positions.float(), frequencies).repeat(1, 2)
        hidden = self.decoder(
            hidden_states=self._embed(batch.tokens) if self.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=angles[:, None, None],
            packed_seq_params=PackParams(layout=batch.layout),
        )
        return self._score(hidden, batch) if self.post_process else hidden

    def _embed(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(input_ids=tokens[None], position_ids=None)
        if self.pad_token is not None:
            # As in transformers, looking up the padding token sends no gradient to its row.
            hidden = torch.where((tokens == self.pad_token)[:, None, None], hidden.detach(), hidden)
        if self.config.sequence_parallel:
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden)
        return hidden

    def _score(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        # Either call sums the gradients that the shards of the vocabulary send back.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.output_layer.weight
        if self.share_embeddings_and_output_weights:
            weight = self.shared_embedding_or_output_weight()
        rows, target_rows = batch.target_places.unique(return_inverse=True)
        return token_logprobs(hidden[rows, 0], weight, target_rows, batch.targets, self.temperature)


def _block_spec(config: TransformerConfig) -> TransformerBlockSubmodules:
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    layer.submodules.input_layernorm = RMSNorm
    layer.submodules.pre_mlp_layernorm = RMSNorm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    layers = [layer] * get_num_layers_to_build(config)
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm)


def _mark_shards(model: torch.nn.Module) -> None:
    """Megatron 0.16 marks shards only if it initialises them, and then miscounts the norm."""
    split_rows = (tensor_parallel.ColumnParallelLinear, tensor_parallel.VocabParallelEmbedding)
    for module in model.modules():
        is_split = isinstance(module, (*split_rows, tensor_parallel.RowParallelLinear))
        if is_split and module.weight is not None:
            dimension = 0 if isinstance(module, split_rows) else 1
            vars(module.weight).update(tensor_model_parallel=True, partition_dim=dimension)
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
