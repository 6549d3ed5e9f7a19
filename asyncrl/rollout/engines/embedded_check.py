"""This module finds a way for the embedded engine to run a model, by sampling from a miniature."""

from typing import Any

import numpy as np
import torch
from msgspec import structs

from asyncrl.config import Config
from asyncrl.models.general.build import vocabulary_of
from asyncrl.models.general.tensors import views_by_file_name
from asyncrl.models.parity import first_that_agrees, own_logprobs, parity_sequences
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.rollout.engines.interface import Request

NEW_TOKENS = 4


def choose_engine_attention(
    config: Config, model: ModelFacts, miniature: Any
) -> tuple[str, str | None]:
    """Compare sampled tokens' log-probabilities with transformers', as `first_that_agrees` says."""
    is_for_cpu = config.run.device != "cuda"  # On a GPU, the engine keeps plain linear layers.
    config = config.model_copy(deep=True)
    config.run.device, config.rollout.dtype = "cpu", "float32"
    prompts = parity_sequences(vocabulary_of(miniature))
    prompts.append(prompts[-1])  # These two requests start in one row of the cache.

    @torch.no_grad()
    def difference_with(implementation: str) -> float:
        facts = structs.replace(model, engine_attention=implementation, stop_tokens=[])
        engine = EmbeddedEngine(config, facts, miniature.config, seed=0, packs_linears=is_for_cpu)
        engine.load_tensors(views_by_file_name(miniature))
        requests = [Request(n, x.tolist(), NEW_TOKENS, 1.0) for n, x in enumerate(prompts)]
        found: list[list[float]] = [[] for _ in requests]
        for request in requests:
            engine.submit(request)
        while outputs := engine.poll():
            for output in outputs:
                found[output.id] += output.logprobs
        expected = [own_logprobs(miniature, np.array(x.context))[-NEW_TOKENS:] for x in requests]
        return float((torch.tensor(found) - torch.stack(expected)).abs().max())

    return first_that_agrees(difference_with, "the embedded engine")
