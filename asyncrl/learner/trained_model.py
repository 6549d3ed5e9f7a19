"""A trained model is the policy or the critic, with its gradient buffers and its optimizer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from asyncrl.config.schema import LearnerSettings
from asyncrl.learner.microbatch import MicroBatch
from asyncrl.learner.options import MegatronOptions

# Megatron calls it with the last stage's scores, for a loss, a count of tokens and what to keep.
LossFunction = Callable[[Tensor], tuple[Tensor, int, Any]]


class TrainedModel:
    """This class holds one rank's part of a model. All ranks call each method alike."""

    def __init__(
        self,
        module: Any,
        options: MegatronOptions,
        settings: LearnerSettings,
        on_progress: Callable[[], None],
    ) -> None:
        self.module, self._settings, self._on_progress = module, settings, on_progress
        self.updates = 0  # the number of steps that changed the weights
        self._ddp = DistributedDataParallel(options.transformer, options.data_parallel, module)
        # The offloading optimizer refuses a float32 parameter's shard that autograd has recorded.
        with torch.set_grad_enabled(not options.optimizer.optimizer_cpu_offload):
            self.optimizer = get_megatron_optimizer(options.optimizer, [self._ddp])

    def run(
        self, batches: list[MicroBatch], loss_functions: Sequence[LossFunction], forward_only: bool
    ) -> list[Any]:
        """Pass the micro-batches through the stages. The last returns what the functions keep."""

        def forward(
            work: Iterator[tuple[MicroBatch, LossFunction]], model: Any
        ) -> tuple[Tensor, LossFunction]:
            batch, loss_function = next(work)
            self._on_progress()
            return model(batch), loss_function

        if not batches:
            return []
        with torch.set_grad_enabled(not forward_only):
            # Without a finalize_model_grads_func, the schedule leaves the gradients alone.
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=zip(batches, loss_functions, strict=True),
                model=self._ddp,
                num_microbatches=len(batches),
                seq_length=self._settings.micro_batch_tokens,  # stages send the real shapes
                micro_batch_size=1,
                forward_only=forward_only,
            )

    def scores_of(self, batches: list[MicroBatch]) -> list[Tensor]:
        """Return each micro-batch's scores on the last stage, and nothing on the others."""
        keep = [lambda scores: (scores.sum(), 0, scores)] * len(batches)
        return self.run(batches, keep, forward_only=True)

    def reduce(self) -> float:
        """Return the summed gradient's norm. All ranks get the same, so they skip together."""
        finalize_model_grads([self._ddp])
        self.optimizer.prepare_grads()
        return float(self.optimizer.get_grad_norm())

    def update(self, norm: float, divisor: float, lr: float) -> None:
        """Divide the summed gradient, whose norm is given, clip it, and take a step of AdamW."""
        settings = self._settings
        limit = settings.max_grad_norm
        clipping = min(1.0, limit / (norm / divisor + 1e-6)) if limit else 1.0
        for group in self.optimizer.param_groups:  # set at every step, since the rate can change
            group["lr"] = lr
            group["betas"] = settings.betas
            group["eps"] = self.optimizer.config.adam_eps
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            group["fused"] = True
        parts = self.optimizer.chained_optimizers  # experts have an optimizer of their own
        for parameter in [each for part in parts for each in part.get_parameters()]:
            # An offloading optimizer has no float32 parameter here to hang the gradient on.
            getattr(parameter, "decoupled_grad", parameter.grad).mul_(clipping / divisor)
        self.optimizer.step_with_ready_grads()
        self.updates += 1

    def clear_gradients(self) -> None:
        self._ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
