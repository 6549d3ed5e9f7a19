"""The policy is Megatron's GPT model, taking packs. This is the one place where it is built."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.learner.layers import PackParams, block_spec, layers_of_stage
from asyncrl.learner.logprobs import Head, token_scores
from asyncrl.learner.lora import add_adapters
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.names import rules_for
from asyncrl.learner.options import LayeredConfig
from asyncrl.learner.routing import take_over_routing
from asyncrl.learner.value_head import ValueHead
from asyncrl.models.architecture import Architecture, family_of
from asyncrl.models.family import CARRIED, TensorRule, TensorRules


class Policy(GPTModel):
    """A policy is one stage of the model. The last returns `token_scores` for the targets.

    The critic is the same model with a value head, whose one row of scores holds the values.
    """

    output_layer: Any

    def __init__(
        self,
        options: LayeredConfig,
        model: Architecture,
        config: Config,
        fast_paths: Collection[str] = (),
        is_critic: bool = False,
    ) -> None:
        if needs_of(config).shares_prefixes and not family_of(model).shares_prefixes:
            raise ConfigError(
                f"A {model.family} model cannot share prefixes. Set learner.share_prefixes=false."
            )
        super().__init__(
            options,
            block_spec(options),
            vocab_size=model.vocab_size + -model.vocab_size % options.tensor_model_parallel_size,
            max_sequence_length=model.context_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied_embeddings and not is_critic,
            position_embedding_type="rope",
            rotary_base=model.rope_theta,
            scatter_embedding_sequence_parallel=False,
        )
        self.architecture = model
        self.temperature = config.rollout.temperature
        self.fuses_head = "head" in fast_paths
        # Megatron's option for this is not used, because its output layer would then demand Apex.
        for module in self.decoder.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = "weight_gradient" in fast_paths
        self.frequencies = self.rotary_pos_emb.inv_freq.to(config.run.device)
        if model.rope_frequencies:
            self.frequencies = self.frequencies.new_tensor(model.rope_frequencies)
        if is_critic and self.post_process:
            del self.output_layer
        if self.pre_process and not is_critic:
            self.carried = _carried_tensors(model, options.params_dtype)
        self.rules = self._find_rules()  # This comes before the adapters, which have no rules.
        if config.lora.rank:
            add_adapters(self, self.rules, config)
        if is_critic and self.post_process:  # Megatron's checkpoints expect a head of this name.
            self.output_layer = ValueHead(model.hidden_size, options.params_dtype)
        for layer in self.decoder.layers:
            take_over_routing(layer, config.learner.replay_routing and not is_critic)
        _mark_shards(self)

    def model_tensors(self) -> Iterator[tuple[str, Tensor, TensorRule]]:
        """Yield this rank's parameters and buffers, except for adapters, with their rules."""
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        for name, rule in self.rules.items():
            yield name, tensors[name], rule

    def forward(self, batch: MicroBatch) -> Tensor:
        # Positions are explicit, since a response goes on from where its shared prompt ends.
        # With an angle for each token, the fused kernel can take the pack for one long sequence.
        angles = torch.outer(batch.positions.float(), self.frequencies).repeat(1, 2)
        hidden = self.decoder(
            hidden_states=self._embed(batch.tokens) if self.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=angles[:, None, None],
            packed_seq_params=PackParams(batch=batch),
        )
        return self._score(hidden, batch) if self.post_process else hidden

    def _find_rules(self) -> TensorRules:
        saved = self.state_dict(keep_vars=True)  # It leaves out the buffers that are only scratch.
        names = [name for name, _ in self.named_parameters()]
        names += [name for name, _ in self.named_buffers() if name in saved]
        model, group = self.architecture, parallel_state.get_expert_model_parallel_group()
        first_expert = model.experts // group.size() * group.rank()
        return rules_for(names, model, layers_of_stage(self.config), first_expert)

    def _embed(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(input_ids=tokens[None], position_ids=None)
        if (pad_token := self.architecture.pad_token) is not None:
            # As in transformers, looking up the padding token sends no gradient to its row.
            hidden = torch.where((tokens == pad_token)[:, None, None], hidden.detach(), hidden)
        if self.config.sequence_parallel:
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden)
        # With frozen embeddings, a recomputed layer would otherwise get no backward pass.
        return hidden.requires_grad_() if torch.is_grad_enabled() else hidden

    def _score(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        is_critic = isinstance(self.output_layer, ValueHead)
        scores = self._values(hidden, batch) if is_critic else self._token_scores(hidden, batch)
        # A loss needs whole responses. Each context-parallel rank gets its own tokens' gradient.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(
            batch.in_target_order(scores), group=parallel_state.get_context_parallel_group()
        )

    def _values(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        if self.config.sequence_parallel:  # Every rank has the whole head, so nothing is summed.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        return self.output_layer(hidden[:, 0].index_select(0, batch.predictors), batch.targets)

    def _token_scores(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        # Either call sums the gradients that the shards of the vocabulary send back.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.output_layer.weight
        if self.share_embeddings_and_output_weights:
            weight = self.shared_embedding_or_output_weight()
        sharers = parallel_state.get_tensor_model_parallel_group()
        head = Head(
            weight, self.architecture.vocab_size, self.temperature, self.fuses_head, sharers
        )
        return token_scores(hidden[:, 0].index_select(0, batch.predictors), head, batch.targets)


def _carried_tensors(model: Architecture, dtype: torch.dtype) -> torch.nn.Module:
    """Hold what replicas and exports need and text does not, such as a vision tower."""
    holder = torch.nn.Module()
    for name, rule in family_of(model).outer_tensors(model).items():
        if name.startswith(CARRIED):
            (shape,) = rule.shapes.values()
            holder.register_buffer(name.removeprefix(CARRIED), torch.empty(shape, dtype=dtype))
    return holder


def _mark_shards(model: torch.nn.Module) -> None:
    """Megatron 0.16 marks shards only if it initialises them, and then miscounts the norm."""
    split_rows = (tensor_parallel.ColumnParallelLinear, tensor_parallel.VocabParallelEmbedding)
    for module in model.modules():
        is_split = isinstance(module, (*split_rows, tensor_parallel.RowParallelLinear))
        if is_split and module.weight is not None:
            dimension = 0 if isinstance(module, split_rows) else 1
            vars(module.weight).update(tensor_model_parallel=True, partition_dim=dimension)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            # Without expert parallelism Megatron takes them for dense, and would not sum their
            # gradients over the tensor-parallel ranks, each of which has them whole.
            vars(parameter).update(allreduce=False, tensor_model_parallel=True)
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
