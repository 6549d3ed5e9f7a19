"""The arithmetic of a step: add up gradients over rounds, then reduce, clip and update once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from asyncrl.algo.loss import policy_gradient, truncated_ratio
from asyncrl.config import Config
from asyncrl.learner.mapping import load_weights
from asyncrl.learner.microbatch import MicroBatch, micro_batches
from asyncrl.learner.model import Policy
from asyncrl.learner.options import megatron_options
from asyncrl.models.architecture import Architecture
from asyncrl.trajectory import Group

SUMS = ("tokens", "packed", "loss", "gap", "capped")


@dataclass(frozen=True)
class StepResult:
    skipped: bool
    metrics: dict[str, float | None]


class Trainer:
    """Every rank calls each method with the same arguments."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        weights: Path | None,  # None if a checkpoint is loaded next
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.model = model
        self.device = torch.device(config.run.device)
        self.updates = 0
        self._on_progress = on_progress
        options = megatron_options(config, model)
        self.policy = Policy(options.transformer, model, config.rollout.temperature)
        self.policy.to(self.device)
        if weights is not None:
            load_weights(self.policy, model, weights)
        self._ddp = DistributedDataParallel(options.transformer, options.data_parallel, self.policy)
        self.optimizer = get_megatron_optimizer(options.optimizer, [self._ddp])
        self.apply_optimizer_settings()
        self._response_tokens = 0
        self._sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self.device)

    def apply_optimizer_settings(self) -> None:
        """Also after loading a checkpoint, which brings its own."""
        settings = self.config.learner
        for group in self.optimizer.param_groups:
            group["lr"] = settings.lr
            group["betas"] = settings.betas
            group["eps"] = self.optimizer.config.adam_eps
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            group["fused"] = True

    def accumulate(self, groups: list[Group]) -> list[tuple[MicroBatch, Tensor]]:
        """One round of passes. On the last stage, returns each micro-batch's log-probabilities."""
        self._response_tokens += sum(int(t.loss_mask.sum()) for g in groups for t in g.trajectories)
        rank = parallel_state.get_data_parallel_rank()
        batches = micro_batches(groups, self.config.learner, rank, self.device)
        if not batches:
            return []
        # Without a finalize_model_grads_func, the schedule leaves the gradients alone.
        return get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=iter(batches),
            model=self._ddp,
            num_microbatches=len(batches),
            seq_length=self.config.learner.micro_batch_tokens,  # stages send the real shapes
            micro_batch_size=1,
        )

    def close_step(self) -> StepResult:
        finalize_model_grads([self._ddp])
        self.optimizer.prepare_grads()
        tokens = max(self._response_tokens, 1)
        # Reduced over all ranks, so they agree on whether to skip.
        norm = float(self.optimizer.get_grad_norm()) / tokens
        skipped = not math.isfinite(norm)
        if not skipped:
            limit = self.config.learner.max_grad_norm
            clipping = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
            for parameter in self.optimizer.get_parameters():
                parameter.grad.mul_(clipping / tokens)
            self.optimizer.step_with_ready_grads()
            self.updates += 1
        metrics = self._metrics(norm, tokens)
        self._ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        self._response_tokens = 0
        self._sums.zero_()
        return StepResult(skipped, metrics)

    def _forward(self, batches: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
        batch = next(batches)
        self._on_progress()
        return model(batch), lambda logprobs: self._loss(batch, logprobs)

    def _loss(self, batch: MicroBatch, logprobs: Tensor) -> tuple[Tensor, int, Any]:
        cap = self.config.algo.ratio_cap
        weights = truncated_ratio(logprobs, batch.sampler_logprobs, cap)
        loss = policy_gradient(logprobs, batch.advantages, weights).sum()
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            sums: dict[str, Tensor | int] = {
                "tokens": len(logprobs),
                "packed": len(batch.tokens) if batch.responses else 0,
                "loss": loss.detach(),
                "gap": (logprobs.detach() - batch.sampler_logprobs).abs().sum(),
                "capped": (weights >= cap).sum(),
            }
            for index, name in enumerate(SUMS):
                self._sums[index] += sums[name]
        return loss, len(logprobs), (batch, logprobs.detach())

    def _metrics(self, norm: float, response_tokens: int) -> dict[str, float | None]:
        dist.all_reduce(self._sums)
        sums = dict(zip(SUMS, self._sums.tolist(), strict=True))
        scored = sums["tokens"] or math.nan
        metrics = {
            "lr": self.config.learner.lr,
            "grad_norm": norm,
            "loss": sums["loss"] / response_tokens,
            "mismatch/abs_logprob_gap": sums["gap"] / scored,
            "ratio/capped": sums["capped"] / scored,
            "tokens/trained": sums["tokens"],
            "tokens/packed": sums["packed"],
        }
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
