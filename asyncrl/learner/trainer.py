"""A step adds up gradients over its rounds, and then reduces, clips and updates once."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from asyncrl.algo import diagnostics, second_moment
from asyncrl.algo.corrections import interpolate
from asyncrl.algo.distillation import with_teacher
from asyncrl.algo.load import load_loss
from asyncrl.algo.needs import needs_of
from asyncrl.algo.objective import denominator, objective
from asyncrl.algo.streams import FromReferencePass
from asyncrl.algo.tokens import Tokens
from asyncrl.config import Config
from asyncrl.config.live import LiveSettings
from asyncrl.config.schedule import learning_rate
from asyncrl.learner import token_advantages
from asyncrl.learner.critic import Critic
from asyncrl.learner.fusions import try_fusions
from asyncrl.learner.loss_scale import LossScale
from asyncrl.learner.mapping import load_weights
from asyncrl.learner.microbatch import MicroBatch, micro_batches
from asyncrl.learner.options import megatron_options
from asyncrl.learner.policies import build_policy
from asyncrl.learner.setup import counts_for_its_copy, from_all_ranks, sum_over_ranks
from asyncrl.learner.shares import RoundShare, deal_round
from asyncrl.learner.snapshot import Snapshot
from asyncrl.learner.trained_model import TrainedModel
from asyncrl.models.architecture import Architecture
from asyncrl.models.companions import CRITIC, REFERENCE
from asyncrl.models.fast_paths import warnings_about
from asyncrl.models.folder import StoredWeights
from asyncrl.models.images import ImageReader
from asyncrl.trajectory import Group


@dataclass(frozen=True)
class StepResult:
    """This record holds a closed step's metrics, and says whether its update was skipped."""

    skipped: bool
    metrics: dict[str, float | None]


@dataclass
class OpenRound:
    """On the last stage, each of these lists has a tensor for each micro-batch, if it is in use."""

    share: RoundShare
    reference: list[Tensor]  # the reference's scores
    advantages: list[Tensor] = field(default_factory=list)


class Trainer:
    """A trainer holds one rank's models and optimizers. All ranks call each method alike."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        # The weights are None if a checkpoint is loaded next, and nothing else starts from them.
        weights: StoredWeights | Path | None,
        on_progress: Callable[[], None] = lambda: None,
        images: ImageReader | None = None,  # Without images, a vision tower is not trained.
        companions: Mapping[str, StoredWeights | Path] = {},  # See `models.companions`.
    ) -> None:
        self.config = config
        self.live = LiveSettings.of(config)  # the loop replaces it between two steps
        self.model = model
        self.needs = needs_of(config)
        if weights is None and self.needs.reads_first_weights:
            raise ValueError("A reference or a critic starts from the first weights. Give them.")
        self.device = torch.device(config.run.device)
        self.version = 0
        self.loss_scale = LossScale() if config.learner.dtype == "float16" else None
        self._rounds: list[OpenRound] = []  # the rounds of the open step
        problems = try_fusions(config, model)
        self.fast_paths = {name for name, problem in problems.items() if not problem}
        self.warnings = warnings_about(problems, "the learner")
        options = megatron_options(config, model, self.fast_paths)
        build = functools.partial(
            build_policy, options.transformer, model, config, self.fast_paths, images
        )
        self.policy = build()
        self._reference: Snapshot | None = None
        if config.algo.reference:
            load_weights(self.policy, companions[REFERENCE])
            self._reference = Snapshot(self.policy, whole=True)
        if weights is not None:
            load_weights(self.policy, weights)
        self.actor = TrainedModel(self.policy, options, config.learner, on_progress)
        if self.needs.has_reference and self._reference is None:
            self._reference = Snapshot(self.policy)
        self.critic: Critic | None = None
        if self.needs.has_critic and weights is not None:
            values = build(is_critic=True)
            load_weights(values, companions[CRITIC] if config.critic.path else weights)
            self.critic = Critic(TrainedModel(values, options, config.learner, on_progress), config)
        self._loss = load_loss(config.algo.method.loss)
        self._published: Snapshot | None = None
        self._published_updates = 0
        self._sums: Counter[str] = Counter()
        self._whitens = config.algo.method.whiten
        self._masks_by_step = config.algo.correction == "m2po"
        self._histogram = torch.zeros(2, second_moment.BINS, dtype=torch.float64).to(self.device)
        self._m2_cutoff = math.inf

    def mark_published(self) -> None:
        """Take the present weights for the published ones, which a loss may clip against."""
        self._published, self._published_updates = None, self.actor.updates
        is_proximal = self.config.algo.method.proximal == "published"
        if is_proximal and self.live.publish_every > 1:
            self._published = Snapshot(self.policy)

    def accumulate(self, groups: list[Group]) -> list[tuple[MicroBatch, Tensor]]:
        """Add the gradients of a round of which every rank has all groups."""
        shares = deal_round(groups, self.config, self.needs, self.model)
        return self.accumulate_share(shares[parallel_state.get_data_parallel_rank()])

    def accumulate_share(self, share: RoundShare) -> list[tuple[MicroBatch, Tensor]]:
        """Add one round's gradients. The last stage returns each micro-batch's logprobs.

        Whitening and M2PO's mask depend on the whole step, so with them the policy's backward
        passes wait until the step closes.
        """
        batches = self._batches_of(share)
        self._rounds.append(this := OpenRound(share, self._scores_under(self._reference, batches)))
        self._estimate_advantages(this, batches)
        return [] if self._whitens else self._pass(this, batches, only_scores=self._masks_by_step)

    def score(self, share: RoundShare) -> tuple[float, int]:
        """Return the sum of a round's log-probabilities, and their count, without training."""
        scores = self.actor.scores_of(self._batches_of(share))
        own = [x[0].double() for x in scores if counts_for_its_copy()]
        sums = sum_over_ranks(
            {"total": sum(float(x.sum()) for x in own), "count": sum(map(len, own))}
        )
        return sums["total"], sums["count"]

    def close_step(self) -> StepResult:
        """Update the weights with the rounds' gradient, unless that is not finite."""
        if self._whitens or self._masks_by_step:
            self._pass_whole_step(is_scored=not self._whitens)
        norms = self._reduce()
        while not math.isfinite(sum(norms)) and self.loss_scale and self.loss_scale.shrink():
            self._clear_gradients()
            for each in self._rounds:
                self._estimate_advantages(each, self._batches_of(each.share))
            self._pass_whole_step(is_scored=True)
            norms = self._reduce()
        self.version += 1
        skipped, lengths = not math.isfinite(sum(norms)), self._lengths()
        metrics = self._close_for_policy(norms[0], lengths, skipped)
        if self.critic:
            metrics |= self._close_for_critic(self.critic, norms[1], lengths, skipped)
        if self.loss_scale and not skipped:
            self.loss_scale.count_good_step()
        self._clear_gradients()
        self._histogram.zero_()
        self._rounds = []
        return StepResult(skipped, {k: x if math.isfinite(x) else None for k, x in metrics.items()})

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    @property
    def _policy_waits(self) -> bool:
        return self.critic is not None and self.critic.is_warming_up

    def _batches_of(self, share: RoundShare) -> list[MicroBatch]:
        flash = "attention" in self.fast_paths
        return micro_batches(share, self.config, self.needs, self.model, flash)

    def _lengths(self) -> list[int]:
        return [length for each in self._rounds for length in each.share.lengths]

    def _estimate_advantages(self, this: OpenRound, batches: list[MicroBatch]) -> None:
        """Give the round its advantages. A critic adds its own gradient meanwhile."""
        algo, here = self.config.algo, batches if parallel_state.is_pipeline_last_stage() else []
        penalties = token_advantages.penalties_of(here, this.reference, algo.kl_reward_coef)
        if self.critic:
            rewards = list(map(token_advantages.rewards_of, here, penalties))
            this.advantages = self.critic.learn(batches, rewards, self._scale)
        else:
            this.advantages = token_advantages.without_critic(this.share, here, penalties, algo)

    def _pass_whole_step(self, is_scored: bool) -> None:
        """Run all of the policy's passes. `is_scored` says that M2PO has seen the rounds."""
        if self._whitens:
            white = iter(token_advantages.whiten([x for r in self._rounds for x in r.advantages]))
            for each in self._rounds:
                each.advantages = [next(white) for _ in each.advantages]
        if self._masks_by_step:
            for each in [] if is_scored else self._rounds:
                self._pass(each, self._batches_of(each.share), only_scores=True)
            histogram = torch.stack(from_all_ranks(self._histogram.cpu())).sum(dim=0)
            self._m2_cutoff = second_moment.cutoff_of(histogram, self.config.algo.m2_limit)
        for each in self._rounds:
            self._pass(each, self._batches_of(each.share), only_scores=False)

    def _pass(
        self, this: OpenRound, batches: list[MicroBatch], only_scores: bool
    ) -> list[tuple[MicroBatch, Tensor]]:
        if self._policy_waits:
            return []
        has_moved = self.actor.updates > self._published_updates
        published = self._scores_under(self._published if has_moved else None, batches)
        end = self._end_with_histogram if only_scores else self._end_with_loss
        # A list that is not in use is empty, and so are all on the stages before the last.
        inputs = itertools.zip_longest(batches, this.advantages, published, this.reference)
        ends = [functools.partial(end, *each) for each in inputs]
        return self.actor.run(batches, ends, forward_only=only_scores)

    def _scores_under(self, snapshot: Snapshot | None, batches: list[MicroBatch]) -> list[Tensor]:
        """Return each micro-batch's logprobs and entropies under other weights, if any."""
        if snapshot is None:
            return []
        with snapshot.in_place():
            return self.actor.scores_of(batches)

    def _end_with_loss(self, batch: MicroBatch, *tensors: Any) -> tuple[Tensor, int, Any]:
        tokens = self._tokens_of(batch, *tensors)
        result = objective(tokens, self._loss, self.config.algo, self._m2_cutoff)
        if parallel_state.get_tensor_model_parallel_rank() == 0 and batch.responses:
            self._sums["packed"] += len(batch.tokens)
        if counts_for_its_copy() and batch.responses:
            self._sums.update(diagnostics.sums_of(tokens, result))
        return result.total * self._scale, len(tokens.ids), (batch, tokens.logprobs.detach())

    def _end_with_histogram(self, batch: MicroBatch, *tensors: Any) -> tuple[Tensor, int, Any]:
        """Ranks that share a micro-batch each count it, which leaves every mean as it is."""
        tokens = self._tokens_of(batch, *tensors)
        self._histogram += second_moment.histogram_of(tokens)
        return tokens.logprobs.sum(), 0, (batch, tokens.logprobs)

    def _tokens_of(
        self,
        batch: MicroBatch,
        advantages: Tensor,
        published: Tensor | None,
        reference: Tensor | None,
        scores: Tensor,
    ) -> Tokens:
        """Join the scores under the present, the published and the reference's weights."""
        logprobs, entropy = scores
        sampler, lags = batch.sampler_logprobs, self.version - batch.versions
        proximal = logprobs.detach() if published is None else published[0]
        if self.config.algo.method.proximal == "sampler":
            proximal = sampler
        elif self.config.algo.method.proximal == "interpolated":
            proximal = interpolate(proximal, sampler, lags)
        tokens = Tokens(
            logprobs=logprobs,
            entropy=entropy,
            sampler_logprobs=sampler,
            proximal_logprobs=proximal,
            advantages=advantages,
            lags=lags,
            responses=batch.target_responses,
            groups=batch.target_groups,
            ids=batch.target_ids,
            streams=batch.target_streams | self._streams_from(reference),
        )
        return with_teacher(tokens, self.config.algo.teacher_coef)

    def _streams_from(self, reference: Tensor | None) -> dict[str, Tensor]:
        """Make the streams whose values come from the scores of the reference's pass."""
        if reference is None:
            return {}
        return {
            stream.name: stream.source.compute(*reference)
            for stream in self.needs.streams
            if isinstance(stream.source, FromReferencePass)
        }

    def _reduce(self) -> list[float]:
        """Return the norm of the policy's summed gradient, and then that of any critic's."""
        return [self.actor.reduce(), *([self.critic.model.reduce()] if self.critic else [])]

    def _close_for_policy(self, norm: float, lengths: list[int], skips: bool) -> dict[str, float]:
        aggregation = self.config.algo.method.aggregation
        count = denominator(aggregation, lengths, self.config.rollout.max_new_tokens)
        sums = sum_over_ranks(self._sums)
        metrics = {
            "grad_norm": norm / (count * self._scale),
            "loss": sums["loss"] / count,
            "loss/scale": self._scale,
            "tokens/packed": sums["packed"],
            **diagnostics.metrics_of(sums, self.needs.trains_on_pairs),
        }
        lr = 0.0 if self._policy_waits else learning_rate(self.config, self.live.lr, self.version)
        if self.config.algo.ess_scaled_lr and metrics["ratio/ess_responses"] > 0:
            lr *= math.sqrt(metrics["ratio/ess_responses"])
        if not (skips or self._policy_waits):
            self.actor.update(norm, count * self._scale, lr)
        return {"lr": lr, **metrics}

    def _close_for_critic(
        self, critic: Critic, norm: float, lengths: list[int], skips: bool
    ) -> dict[str, float]:
        divisor = max(sum(lengths), 1) * self._scale
        lr = learning_rate(self.config, self.config.critic.lr, self.version)
        if not skips:
            critic.model.update(norm, divisor, lr)
        return critic.metrics() | {"critic/grad_norm": norm / divisor, "critic/lr": lr}

    def _clear_gradients(self) -> None:
        self.actor.clear_gradients()
        self._sums.clear()
        if self.critic:
            self.critic.clear()
