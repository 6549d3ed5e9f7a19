"""With `learner.layers=transformers`, the policy is transformers' own model, taking packs."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import ModelType
from torch import Tensor
from transformers import GradientCheckpointingLayer

from asyncrl.config import Config
from asyncrl.learner.logprobs import Head, token_scores
from asyncrl.learner.lora import ADAPTER, Adapter
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.plain_head import plain_scores
from asyncrl.learner.value_head import ValueHead
from asyncrl.models.architecture import PACKED, Architecture
from asyncrl.models.family import TensorRule
from asyncrl.models.general.build import (
    adaptable_layers,
    build,
    config_of,
    decoder_layers,
    vision_tower,
)
from asyncrl.models.general.family import attention_of
from asyncrl.models.general.forward import HeadTap, PackImages, hidden_states
from asyncrl.models.general.tensors import own_tensors, tensor_rules
from asyncrl.models.images import ImageReader
from asyncrl.models.recompute import recomputed

INNER = "inner."  # The model's own names come after this.


class GeneralPolicy(torch.nn.Module):
    """This policy offers what `Policy` does, and holds the whole model on every rank."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        options: TransformerConfig,
        model: Architecture,
        config: Config,
        fast_paths: Collection[str] = (),
        images: ImageReader | None = None,
        is_critic: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.architecture, self.images = options, model, images
        self.temperature, self.fuses_head = config.rollout.temperature, "head" in fast_paths
        dtype = getattr(torch, config.learner.dtype)
        self.inner = build(config_of(model), dtype, config.run.device, attention_of(model))
        self.rules = tensor_rules(self.inner)  # This comes before the adapters, which have none.
        self._tap = HeadTap(self.inner)
        tower = vision_tower(self.inner)
        if tower is not None and (config.learner.freeze_vision or images is None):
            tower.requires_grad_(False)
        if config.lora.rank:
            self._add_adapters(config)
        self.value_head = self._value_head(dtype) if is_critic else None
        if config.learner.megatron_args.get("recompute_granularity"):
            blocks = [x for x in self.inner.modules() if isinstance(x, GradientCheckpointingLayer)]
            for layer in {*decoder_layers(self.inner)[1], *blocks}:
                layer.forward = functools.partial(recomputed, layer.forward)
        for parameter in self.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)

    def model_tensors(self) -> Iterator[tuple[str, Tensor, TensorRule]]:
        """Yield the parameters and buffers, except for adapters, with their rules."""
        tensors = own_tensors(self.inner)
        for name, rule in self.rules.items():
            yield INNER + name, tensors[name], rule

    def sharded_state_dict(self, **_: Any) -> dict[str, ShardedTensor]:
        """Describe each tensor for a checkpoint. All ranks hold copies of it."""
        copy = (0, 0, parallel_state.get_data_parallel_rank())
        tensors = own_tensors(self.inner)
        if self.value_head:
            tensors = tensors | dict(self.value_head.named_parameters("value_head"))
        return {
            name: ShardedTensor.from_rank_offsets(name, tensor, replica_id=copy)
            for name, tensor in tensors.items()
        }

    def set_input_tensor(self, _: Any) -> None:
        """Megatron's schedule hands over the previous stage's output, and there is none."""

    def forward(self, batch: MicroBatch) -> Tensor:
        layout = batch.layout if attention_of(self.architecture) == PACKED else None
        images = PackImages(self.images, batch.image_tokens)
        hidden = hidden_states(self.inner, self._tap, batch.pack, layout, images)
        linear, vocabulary = self.inner.get_output_embeddings(), self.architecture.vocab_size
        hidden = hidden.index_select(0, batch.predictors).to(linear.weight.dtype)
        if self.value_head:
            scores = self.value_head(hidden, batch.targets)
        elif linear.bias is None and self._tap.cap is None:
            temperature = self.temperature / self._tap.scale
            head = Head(linear.weight, vocabulary, temperature, self.fuses_head)
            scores = token_scores(hidden, head, batch.targets)
        else:
            logits_of = functools.partial(self._logits, linear)
            scores = plain_scores(hidden, logits_of, batch.targets)
        return batch.in_target_order(scores)

    def _value_head(self, dtype: torch.dtype) -> ValueHead:
        """The output layer stays where transformers expects it, but is no longer trained."""
        linear = self.inner.get_output_embeddings()
        if not self.architecture.tied_embeddings:
            linear.requires_grad_(False)
        return ValueHead(linear.weight.shape[1], dtype)

    def _logits(self, linear: torch.nn.Linear, hidden: Tensor) -> Tensor:
        logits = linear(hidden)[:, : self.architecture.vocab_size].float()
        return self._tap.as_the_model_does(logits) / self.temperature

    def _add_adapters(self, config: Config) -> None:
        self.requires_grad_(False)
        for name, linear in adaptable_layers(self.inner, self.rules).items():
            adapter = Adapter(self.rules[f"{name}.weight"], config)
            adapter.names = [name]  # PEFT goes by the module's name, which the files may not have.
            linear.add_module(ADAPTER, adapter)
            linear.register_forward_hook(_add_adapter)


def _add_adapter(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    adapter = getattr(linear, ADAPTER)
    return output + adapter.scale * (inputs[0] @ adapter.a[0].T @ adapter.b[0].T)
