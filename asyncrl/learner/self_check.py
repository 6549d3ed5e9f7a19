"""At every start, the learner must match transformers on a miniature, in the run's own layout."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.learner.mapping import load_weights
from asyncrl.learner.microbatch import micro_batches
from asyncrl.learner.options import megatron_options
from asyncrl.learner.policies import build_policy
from asyncrl.learner.setup import from_all_ranks
from asyncrl.learner.shares import RoundShare, TrainingSequence
from asyncrl.models.architecture import GENERAL
from asyncrl.models.parity_files import ParityCase, read_case
from asyncrl.trajectory import Ints, Trajectory


def check_against_transformers(config: Config, folder: Path, fast_paths: Collection[str]) -> float:
    """Return the mean difference in log-probabilities, or refuse the model. All ranks call this."""
    case = read_case(folder)
    with torch.no_grad():
        found = _logprobs_of(case, _for_miniature(config), folder, fast_paths)
    ours = float(np.abs(found[0] - np.concatenate(case.logprobs)).mean()) if found else 0.0
    difference = float(np.max(from_all_ranks(ours)))
    if not difference <= case.tolerance:
        remedy = "" if case.model.family == GENERAL else " Set learner.layers=transformers."
        raise ConfigError(
            "The learner refuses the model: on a small copy of it, its log-probabilities differ "
            f"from transformers' by {difference:.2g} on average, and rounding explains at most "
            f"{case.tolerance:.2g}.{remedy}"
        )
    return difference


def _for_miniature(config: Config) -> Config:
    config = config.model_copy(deep=True)
    config.rollout.temperature, config.learner.replay_routing = 1.0, False
    options = config.learner.megatron_args
    by_depth = ("num_layers_in_", "recompute_")  # The miniature has fewer layers.
    config.learner.megatron_args = {k: x for k, x in options.items() if not k.startswith(by_depth)}
    return config


def _logprobs_of(
    case: ParityCase, config: Config, folder: Path, fast_paths: Collection[str]
) -> list[np.ndarray]:
    """Score all the sequences in one pack. Only the last stage returns anything."""
    options = megatron_options(config, case.model, fast_paths).transformer
    policy = build_policy(options, case.model, config, fast_paths)
    load_weights(policy, folder)
    sequences = [TrainingSequence(Trajectory(), 0, Ints(x[:1])) for x in case.sequences]
    for sequence, tokens, logprobs in zip(sequences, case.sequences, case.logprobs, strict=True):
        sequence.response.extend(tokens[1:], logprobs, 0)
    share = RoundShare([sequences], [], (0, case.model.layers))
    needs = replace(needs_of(config), streams=())
    (batch,) = micro_batches(share, config, needs, case.model, "attention" in fast_paths)
    return get_forward_backward_func()(
        forward_step_func=lambda _, model: (model(batch), _keep_logprobs),
        data_iterator=None,
        model=policy,
        num_microbatches=1,
        seq_length=len(batch.tokens),
        micro_batch_size=1,
        forward_only=True,
    )


def _keep_logprobs(scores: torch.Tensor) -> tuple[torch.Tensor, int, np.ndarray]:
    return scores.sum(), 0, scores[0].cpu().numpy()
