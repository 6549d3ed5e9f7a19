"""The parity check compares a small pack with single sequences in transformers' own forward pass.

It runs on a miniature of the model, so it takes seconds even for a very large one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.errors import ConfigError
from asyncrl.models.architecture import PACKED
from asyncrl.models.general.build import vocabulary_of
from asyncrl.models.general.forward import HeadTap, hidden_states
from asyncrl.models.miniature import quietly, rebuilt
from asyncrl.models.packing.attention import layout_of
from asyncrl.models.packing.pack import pack

TOLERANCE = 1e-3  # for a log-probability in float32 on a CPU, and relatively for the gradient
IMPLEMENTATIONS = (PACKED, "sdpa", "eager")  # The two plain ones take one sequence at a time.


def parity_sequences(vocabulary: int) -> list[np.ndarray]:
    """Make responses that part from a prompt at different places, and a sequence by itself."""
    tokens = np.random.default_rng(0).integers(min(3, vocabulary - 1), vocabulary, 64, np.int32)
    return [
        tokens[:30],
        np.r_[tokens[:19], tokens[30:39]],
        np.r_[tokens[:14], tokens[39:45]],
        tokens[45:],
    ]


def own_logprobs(module: Any, tokens: np.ndarray) -> Tensor:
    """Return the log-probability of each token but the first, from the model's own logits."""
    ids = torch.from_numpy(tokens).long()
    return _picked(module(ids[None], use_cache=False).logits[0, :-1], ids[1:])


@quietly()
def first_that_agrees(difference_with: Callable[[str], float], what: str) -> tuple[str, str | None]:
    """Return the fastest attention that agrees with transformers, and why a faster one does not."""
    problems = []
    for implementation in IMPLEMENTATIONS:
        try:
            difference = difference_with(implementation)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")[:200]
            problems.append(f"it failed with {type(error).__name__}: {reason}")
            continue
        if difference <= TOLERANCE:
            return implementation, problems[0] if problems else None
        problems.append(f"it differs from transformers by {difference:.2g}")
    raise ConfigError(f"model.path: {what} cannot run the model, because {problems[-1]}.")


def choose_learner_attention(miniature: Any) -> tuple[str, str | None]:
    """Check the general route's log-probabilities and gradient, as `first_that_agrees` says."""
    sequences = parity_sequences(vocabulary_of(miniature))
    expected = [own_logprobs(miniature, tokens) for tokens in sequences]
    if (expected[0][:18] - expected[1][:18]).abs().max() > TOLERANCE:
        raise ConfigError(
            "model.path: the model is not causal: a token's result depends on later tokens."
        )
    gradient = _gradient_of(torch.cat(expected), miniature)

    def difference_with(implementation: str) -> float:
        module = rebuilt(miniature, torch.float32, implementation)
        packed = pack(sequences, share=implementation == PACKED)
        layout = layout_of(packed, torch.device("cpu")) if implementation == PACKED else None
        tap = HeadTap(module)
        logits = module.get_output_embeddings()(hidden_states(module, tap, packed, layout))
        logits = tap.as_the_model_does(logits[:, : vocabulary_of(module)])
        tokens = torch.from_numpy(packed.tokens)
        found = torch.cat([_picked(logits[path[:-1]], tokens[path[1:]]) for path in packed.paths])
        relative = (_gradient_of(found, module) - gradient).norm() / gradient.norm()
        return float((found - torch.cat(expected)).abs().max().maximum(relative).detach())

    return first_that_agrees(difference_with, "the learner")


def _picked(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]


def _gradient_of(logprobs: Tensor, module: Any) -> Tensor:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(logprobs.sum(), parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
