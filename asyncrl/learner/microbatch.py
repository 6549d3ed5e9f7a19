"""From groups to each data-parallel rank's micro-batches."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.schema import LearnerSettings
from asyncrl.packing.attention import Layout, layout_of
from asyncrl.packing.pack import pack, split
from asyncrl.trajectory import Group, Trajectory


@dataclass(frozen=True)
class Example:
    response: Trajectory
    inputs: np.ndarray  # the prompt and the response, less the last token, which predicts nothing


@dataclass(frozen=True)
class MicroBatch:
    responses: list[Trajectory]
    tokens: Tensor
    positions: Tensor
    layout: Layout
    # The rest have an entry for each sampled token, in the order of `responses`.
    targets: Tensor
    target_places: Tensor  # where in the pack the token stands that predicts it
    advantages: Tensor
    sampler_logprobs: Tensor


def examples_of(groups: list[Group]) -> list[Example]:
    """The responses that need a pass. One without an advantage adds nothing to the gradient."""
    return [
        Example(response, np.concatenate([response.prompt_in(group.prompt), response.tokens])[:-1])
        for group in groups
        for response in group.trajectories
        if response.advantage != 0 and response.tokens
    ]


def packs_of(examples: list[Example], settings: LearnerSettings) -> list[list[Example]]:
    inputs = [example.inputs for example in examples]
    share, ranks = settings.share_prefixes, settings.data_parallel
    packs = split(inputs, settings.micro_batch_tokens, share)
    if 0 < len(packs) < ranks:
        # Smaller packs, so that no rank idles.
        total = sum(len(pack([inputs[i] for i in chosen], share).tokens) for chosen in packs)
        packs = split(inputs, math.ceil(total / ranks) + max(map(len, inputs)) // 2, share)
    return [[examples[index] for index in chosen] for chosen in packs]


def micro_batches(
    groups: list[Group], settings: LearnerSettings, rank: int, device: torch.device
) -> list[MicroBatch]:
    """Every data-parallel rank gets equally many; the spare ones have no targets."""
    packs = packs_of(examples_of(groups), settings)
    packs += [[] for _ in range(-len(packs) % settings.data_parallel)]
    return [
        _build(examples, settings, device) for examples in packs[rank :: settings.data_parallel]
    ]


def _build(examples: list[Example], settings: LearnerSettings, device: torch.device) -> MicroBatch:
    inputs = [example.inputs for example in examples] or [np.zeros(1, np.int32)]
    packed = pack(inputs, settings.share_prefixes)
    if padding := -len(packed.tokens) % settings.tensor_parallel:
        # Sequence parallelism needs an even split. No token that counts can see these.
        inputs[-1] = np.pad(inputs[-1], (0, padding))
        packed = pack(inputs, settings.share_prefixes)

    targets: list[int] = []
    places: list[int] = []
    advantages: list[float] = []
    logprobs: list[float] = []
    for example, path in zip(examples, packed.paths, strict=False):
        response, end = example.response, len(example.inputs)
        sampled = response.loss_mask
        targets.extend(np.asarray(response.tokens)[sampled].tolist())
        places.extend(path[end - len(response.tokens) : end][sampled].tolist())
        advantages.extend([response.advantage] * int(sampled.sum()))
        logprobs.extend(np.asarray(response.logprobs)[sampled].tolist())
    return MicroBatch(
        responses=[example.response for example in examples],
        tokens=torch.from_numpy(packed.tokens).to(device),
        positions=torch.from_numpy(packed.positions).to(device),
        layout=layout_of(packed, device),
        targets=torch.tensor(targets, dtype=torch.long, device=device),
        target_places=torch.tensor(places, dtype=torch.long, device=device),
        advantages=torch.tensor(advantages, dtype=torch.float32, device=device),
        sampler_logprobs=torch.tensor(logprobs, dtype=torch.float32, device=device),
    )
