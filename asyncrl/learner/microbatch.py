"""From groups to each rank's micro-batches."""

from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from asyncrl.config import Config
from asyncrl.config.algo import needs_every_response
from asyncrl.learner.logprobs import Targets
from asyncrl.models.architecture import Architecture
from asyncrl.models.packing.attention import Layout, layout_of, places_of
from asyncrl.models.packing.balance import deal
from asyncrl.models.packing.pack import Pack, pack
from asyncrl.trajectory import Group, Trajectory


@dataclass(frozen=True)
class TrainingSequence:
    response: Trajectory
    inputs: np.ndarray  # the prompt and the response, less the last token, which predicts nothing


@dataclass(frozen=True)
class MicroBatch:
    responses: list[Trajectory]
    # These have an entry for each token of this context-parallel rank's part of the pack.
    tokens: Tensor
    positions: Tensor
    routes: Tensor | None  # [token, layer, choice]: the sampler's experts, or -1
    layout: Layout
    # Only those of `tokens` that predict a sampled token get logits.
    predictors: Tensor
    targets: Targets
    target_order: Tensor  # where each of the targets stands among the entries below
    # The rest have an entry for each sampled token of the whole pack, in the order of `responses`.
    target_responses: Tensor
    advantages: Tensor
    versions: Tensor
    sampler_logprobs: Tensor


def micro_batches(
    groups: list[Group], config: Config, model: Architecture, flash: bool
) -> list[MicroBatch]:
    """Every data-parallel rank gets equally many; the spare ones have no targets."""
    settings, needs_all = config.learner, needs_every_response(config.algo)
    examples = [
        TrainingSequence(
            response, np.concatenate([response.prompt_in(group.prompt), response.tokens])[:-1]
        )
        for group in groups
        for response in group.trajectories
        if response.loss_mask.any() and (needs_all or response.advantage != 0)
    ]
    inputs = [example.inputs for example in examples]
    hands = deal(inputs, settings.micro_batch_tokens, settings.shares, settings.data_parallel)
    return [
        _build([examples[index] for index in chosen], config, model, flash)
        for chosen in hands[parallel_state.get_data_parallel_rank()]
    ]


def _build(
    examples: list[TrainingSequence], config: Config, model: Architecture, flash: bool
) -> MicroBatch:
    device = torch.device(config.run.device)
    packed = _pack_evenly([example.inputs for example in examples], config)
    part = (parallel_state.get_context_parallel_rank(), config.learner.context_parallel)
    ours = places_of(len(packed.tokens), *part)
    local_place = np.full(len(packed.tokens), -1)
    local_place[ours] = np.arange(len(ours))

    responses = [example.response for example in examples]
    places = [
        local_place[path[len(example.inputs) - len(example.response.tokens) : len(example.inputs)]]
        for example, path in zip(examples, packed.paths, strict=False)
    ]

    def sampled_on_host(values: list) -> np.ndarray:
        """From a value or an array for each response, one entry for each of its sampled tokens."""
        pieces = [np.empty(0, np.int64)]
        for response, value in zip(responses, values, strict=True):
            pieces.append(np.broadcast_to(value, len(response.tokens))[response.loss_mask])
        return np.concatenate(pieces)

    def sampled(values: list, dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(sampled_on_host(values)).to(device, dtype)

    target_places = sampled_on_host(places)  # -1 where another rank has the predicting token
    order = target_places.argsort(kind="stable")[np.count_nonzero(target_places < 0) :]
    predictors, counts = np.unique(target_places[order], return_counts=True)
    target_tokens = sampled_on_host([response.tokens for response in responses])[order]
    routes = None
    if config.learner.replay_routing:
        routes = torch.from_numpy(_routes(examples, packed, model)[ours]).to(device)
    return MicroBatch(
        responses=responses,
        tokens=torch.from_numpy(packed.tokens[ours]).to(device),
        positions=torch.from_numpy(packed.positions[ours]).to(device),
        routes=routes,
        layout=layout_of(packed, device, *part, flash=flash),
        predictors=torch.from_numpy(predictors).to(device),
        targets=Targets.of(target_tokens, counts, device),
        target_order=torch.from_numpy(order).to(device),
        target_responses=sampled(list(range(len(responses))), torch.long),
        advantages=sampled([response.advantage for response in responses], torch.float32),
        versions=sampled([response.versions for response in responses], torch.long),
        sampler_logprobs=sampled([response.logprobs for response in responses], torch.float32),
    )


def _pack_evenly(inputs: list[np.ndarray], config: Config) -> Pack:
    """Padded for sequence and context parallelism, where no token that counts can see it."""
    settings = config.learner
    multiple = settings.tensor_parallel
    if settings.context_parallel > 1:
        multiple *= 2 * settings.context_parallel
    inputs = inputs or [np.zeros(1, np.int32)]
    packed = pack(inputs, settings.shares)
    while padding := -len(packed.tokens) % multiple:
        inputs[-1] = np.pad(inputs[-1], (0, padding))
        packed = pack(inputs, settings.shares)
    return packed


def _routes(examples: list[TrainingSequence], packed: Pack, model: Architecture) -> np.ndarray:
    shape = (model.layers, model.experts_per_token)
    routes = np.full((len(packed.tokens), *shape), -1, np.int16)
    for example, path in zip(examples, packed.paths, strict=False):
        known = np.frombuffer(example.response.streams.get("routes", b""), np.uint8)
        tokens = min(len(known) // routes[0].size, len(example.inputs))
        routes[path[:tokens]] = known[: tokens * routes[0].size].reshape(tokens, *shape)
    return routes
