"""A step adds up gradients over its rounds, and then reduces, clips and updates once."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from asyncrl.algo import diagnostics, second_moment
from asyncrl.algo.corrections import interpolate
from asyncrl.algo.load import load_loss
from asyncrl.algo.needs import needs_of
from asyncrl.algo.objective import denominator, objective
from asyncrl.algo.streams import FromReferencePass
from asyncrl.algo.tokens import Tokens
from asyncrl.config import Config
from asyncrl.config.live import LiveSettings
from asyncrl.config.schedule import learning_rate
from asyncrl.learner.fusions import try_fusions
from asyncrl.learner.loss_scale import LossScale
from asyncrl.learner.mapping import load_weights
from asyncrl.learner.microbatch import MicroBatch, micro_batches
from asyncrl.learner.options import megatron_options
from asyncrl.learner.policies import build_policy
from asyncrl.learner.setup import from_all_ranks
from asyncrl.learner.shares import RoundShare, deal_round
from asyncrl.learner.snapshot import Snapshot
from asyncrl.models.architecture import Architecture
from asyncrl.models.fast_paths import warnings_about
from asyncrl.models.folder import StoredWeights
from asyncrl.models.images import ImageReader
from asyncrl.trajectory import Group

# Megatron calls it with the last stage's scores, for a loss, a count of tokens and what to keep.
LossFunction = Callable[[Tensor], tuple[Tensor, int, Any]]


@dataclass(frozen=True)
class StepResult:
    """This record holds a closed step's metrics, and says whether its update was skipped."""

    skipped: bool
    metrics: dict[str, float | None]


class Trainer:
    """A trainer holds one rank's model and optimizer. All ranks call each method alike."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        # The weights are None if a checkpoint is loaded next, and no reference is needed.
        weights: StoredWeights | Path | None,
        on_progress: Callable[[], None] = lambda: None,
        images: ImageReader | None = None,  # Without images, a vision tower is not trained.
    ) -> None:
        self.config = config
        self.live = LiveSettings.of(config)  # the loop replaces it between two steps
        self.model = model
        self.needs = needs_of(config)
        if weights is None and self.needs.has_reference:
            raise ValueError("The objective needs a reference, so the first weights must be given.")
        self.device = torch.device(config.run.device)
        self.version = 0
        self.updates = 0  # the number of steps that were not skipped
        self.loss_scale = LossScale() if config.learner.dtype == "float16" else None
        self.rounds: list[RoundShare] = []  # the rounds of the open step
        self._on_progress = on_progress
        problems = try_fusions(config, model)
        self.fast_paths = {name for name, problem in problems.items() if not problem}
        self.warnings = warnings_about(problems, "the learner")
        options = megatron_options(config, model, self.fast_paths)
        self.policy = build_policy(options.transformer, model, config, self.fast_paths, images)
        if weights is not None:
            load_weights(self.policy, weights)
        self._ddp = DistributedDataParallel(options.transformer, options.data_parallel, self.policy)
        # The offloading optimizer refuses a float32 parameter's shard that autograd has recorded.
        with torch.set_grad_enabled(not options.optimizer.optimizer_cpu_offload):
            self.optimizer = get_megatron_optimizer(options.optimizer, [self._ddp])
        self._loss = load_loss(config.algo.method.loss)
        self._reference = Snapshot(self.policy) if self.needs.has_reference else None
        self._published: Snapshot | None = None
        self._published_updates = 0
        self._sums: Counter[str] = Counter()
        self._masks_by_step = config.algo.correction == "m2po"
        self._histogram = torch.zeros(2, second_moment.BINS, dtype=torch.float64).to(self.device)
        self._m2_cutoff = math.inf

    def mark_published(self) -> None:
        """Take the present weights for the published ones, which a loss may clip against."""
        self._published, self._published_updates = None, self.updates
        is_proximal = self.config.algo.method.proximal == "published"
        if is_proximal and self.live.publish_every > 1:
            self._published = Snapshot(self.policy)

    def accumulate(self, groups: list[Group]) -> list[tuple[MicroBatch, Tensor]]:
        """Add the gradients of a round of which every rank has all groups."""
        shares = deal_round(groups, self.config, self.needs, self.model)
        return self.accumulate_share(shares[parallel_state.get_data_parallel_rank()])

    def accumulate_share(self, share: RoundShare) -> list[tuple[MicroBatch, Tensor]]:
        """Add one round's gradients. The last stage returns each micro-batch's logprobs.

        M2PO's mask depends on the whole step, so there the round is only scored for now.
        """
        self.rounds.append(share)
        with torch.set_grad_enabled(not self._masks_by_step):
            return self._pass(share, only_scores=self._masks_by_step)

    def close_step(self) -> StepResult:
        """Update the weights with the rounds' gradient, unless that is not finite."""
        if self._masks_by_step:
            histogram = torch.stack(from_all_ranks(self._histogram.cpu())).sum(dim=0)
            self._m2_cutoff = second_moment.cutoff_of(histogram, self.config.algo.m2_limit)
            self._histogram.zero_()
            self._pass_all_rounds()
        norm = self._reduce()
        while not math.isfinite(norm) and self.loss_scale and self.loss_scale.shrink():
            self._clear_gradients()
            self._pass_all_rounds()
            norm = self._reduce()
        self.version += 1
        lengths = [length for share in self.rounds for length in share.lengths]
        aggregation = self.config.algo.method.aggregation
        count = denominator(aggregation, lengths, self.config.rollout.max_new_tokens)
        divisor = count * self._scale
        metrics = self._metrics(norm / divisor, count)
        lr = learning_rate(self.config, self.live, self.version)
        if self.config.algo.ess_scaled_lr:
            lr *= math.sqrt(metrics["ratio/ess_responses"] or 1.0)
        if math.isfinite(norm):
            limit = self.config.learner.max_grad_norm
            clipping = min(1.0, limit / (norm / divisor + 1e-6)) if limit else 1.0
            self._update(clipping / divisor, lr)
        self._clear_gradients()
        self.rounds = []
        return StepResult(not math.isfinite(norm), {"lr": lr, **metrics})

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _pass_all_rounds(self) -> None:
        for share in self.rounds:
            self._pass(share, only_scores=False)

    def _pass(self, share: RoundShare, only_scores: bool) -> list[tuple[MicroBatch, Tensor]]:
        flash = "attention" in self.fast_paths
        batches = micro_batches(share, self.config, self.needs, self.model, flash)
        if not batches:
            return []
        has_moved = self.updates > self._published_updates
        published = self._scores_under(self._published if has_moved else None, batches)
        reference = self._scores_under(None if only_scores else self._reference, batches)
        end = self._end_with_histogram if only_scores else self._end_with_loss
        loss_functions = [
            functools.partial(end, *inputs)
            for inputs in zip(batches, published, reference, strict=True)
        ]
        return self._run(batches, loss_functions, forward_only=only_scores)

    def _run(
        self, batches: list[MicroBatch], loss_functions: Sequence[LossFunction], forward_only: bool
    ) -> list[Any]:
        def forward(
            work: Iterator[tuple[MicroBatch, LossFunction]], model: Any
        ) -> tuple[Tensor, LossFunction]:
            batch, loss_function = next(work)
            self._on_progress()
            return model(batch), loss_function

        # Without a finalize_model_grads_func, the schedule leaves the gradients alone.
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=zip(batches, loss_functions, strict=True),
            model=self._ddp,
            num_microbatches=len(batches),
            seq_length=self.config.learner.micro_batch_tokens,  # stages send the real shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def _scores_under(
        self, snapshot: Snapshot | None, batches: list[MicroBatch]
    ) -> Sequence[Tensor | None]:
        """Return each micro-batch's logprobs and entropies under other weights, if any."""
        found = []  # stays empty on all stages but the last
        if snapshot is not None:
            with snapshot.in_place():
                loss_functions = [lambda scores: (scores.sum(), 0, scores)] * len(batches)
                found = self._run(batches, loss_functions, forward_only=True)
        return found or [None] * len(batches)

    def _end_with_loss(
        self, batch: MicroBatch, published: Tensor | None, reference: Tensor | None, scores: Tensor
    ) -> tuple[Tensor, int, Any]:
        tokens = self._tokens_of(batch, published, reference, scores)
        result = objective(tokens, self._loss, self.config.algo, self._m2_cutoff)
        if parallel_state.get_tensor_model_parallel_rank() == 0 and batch.responses:
            self._sums["packed"] += len(batch.tokens)
            if parallel_state.get_context_parallel_rank() == 0:
                self._sums.update(diagnostics.sums_of(tokens, result))
        return result.total * self._scale, len(tokens.ids), (batch, tokens.logprobs.detach())

    def _end_with_histogram(
        self, batch: MicroBatch, published: Tensor | None, reference: Tensor | None, scores: Tensor
    ) -> tuple[Tensor, int, Any]:
        """Ranks that share a micro-batch each count it, which leaves every mean as it is."""
        tokens = self._tokens_of(batch, published, reference, scores)
        self._histogram += second_moment.histogram_of(tokens)
        return scores.sum(), 0, (batch, tokens.logprobs)

    def _tokens_of(
        self, batch: MicroBatch, published: Tensor | None, reference: Tensor | None, scores: Tensor
    ) -> Tokens:
        """Join the scores under the present, published and first weights."""
        logprobs, entropy = scores
        sampler, lags = batch.sampler_logprobs, self.version - batch.versions
        proximal = logprobs.detach() if published is None else published[0]
        if self.config.algo.method.proximal == "sampler":
            proximal = sampler
        elif self.config.algo.method.proximal == "interpolated":
            proximal = interpolate(proximal, sampler, lags)
        return Tokens(
            logprobs=logprobs,
            entropy=entropy,
            sampler_logprobs=sampler,
            proximal_logprobs=proximal,
            advantages=batch.advantages,
            lags=lags,
            responses=batch.target_responses,
            groups=batch.target_groups,
            ids=batch.target_ids,
            streams=batch.target_streams | self._streams_from(reference),
        )

    def _streams_from(self, reference: Tensor | None) -> dict[str, Tensor]:
        """Make the streams whose values come from the scores of the reference's pass."""
        if reference is None:
            return {}
        return {
            stream.name: stream.source.compute(*reference)
            for stream in self.needs.streams
            if isinstance(stream.source, FromReferencePass)
        }

    def _reduce(self) -> float:
        """Return the summed gradient's norm. All ranks get the same, so they skip together."""
        finalize_model_grads([self._ddp])
        self.optimizer.prepare_grads()
        return float(self.optimizer.get_grad_norm())

    def _update(self, factor: float, lr: float) -> None:
        settings = self.config.learner
        for group in self.optimizer.param_groups:  # set at every step, since the rate can change
            group["lr"] = lr
            group["betas"] = settings.betas
            group["eps"] = self.optimizer.config.adam_eps
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]
            group["fused"] = True
        parts = self.optimizer.chained_optimizers  # experts have an optimizer of their own
        for parameter in [each for part in parts for each in part.get_parameters()]:
            # An offloading optimizer has no float32 parameter here to hang the gradient on.
            getattr(parameter, "decoupled_grad", parameter.grad).mul_(factor)
        self.optimizer.step_with_ready_grads()
        self.updates += 1
        if self.loss_scale:
            self.loss_scale.count_good_step()

    def _clear_gradients(self) -> None:
        self._ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        self._sums.clear()

    def _metrics(self, norm: float, count: int) -> dict[str, float | None]:
        sums: Counter[str] = Counter()
        for part in from_all_ranks(self._sums):
            sums.update(part)
        metrics = {
            "grad_norm": norm,
            "loss": sums["loss"] / count,
            "loss/scale": self._scale,
            "tokens/packed": sums["packed"],
            **diagnostics.metrics_of(sums),
        }
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
