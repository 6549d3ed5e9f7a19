"""This module turns a rank's share of a round into micro-batches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from asyncrl.algo.needs import Needs
from asyncrl.algo.streams import Stream, token_advantages
from asyncrl.config import Config
from asyncrl.learner.logprobs import Targets
from asyncrl.learner.shares import RoundShare, TrainingSequence, response_numbers, stream_in
from asyncrl.models.architecture import Architecture
from asyncrl.models.packing.attention import Layout, layout_of, places_of
from asyncrl.models.packing.pack import Pack, pack
from asyncrl.models.packing.recurrent import Branches
from asyncrl.trajectory import Trajectory


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch holds what the model and the loss need for one pass, on the device."""

    responses: list[Trajectory]
    pack: Pack  # This is the whole pack, on the host, with its images marked.
    image_tokens: dict[int, int]  # the number of tokens of each image, by its key
    # These have an entry for each token of this context-parallel rank's part of the pack.
    tokens: Tensor
    positions: Tensor
    input_streams: dict[str, Tensor]  # the streams that the model reads
    first_layer: int  # the layer at which the values of a per-layer stream start
    layout: Layout
    # Only those of `tokens` that predict a sampled token get logits.
    predictors: Tensor
    targets: Targets
    target_order: Tensor  # where each of the targets stands among the entries below
    # The rest have an entry for each sampled token of the whole pack, in the order of `responses`.
    target_ids: Tensor
    target_responses: Tensor
    target_groups: Tensor
    target_streams: dict[str, Tensor]  # the streams that came with the responses
    advantages: Tensor
    versions: Tensor
    sampler_logprobs: Tensor

    def in_target_order(self, scores: Tensor) -> Tensor:
        """Put rows of scores for `targets` in the order of `responses`, with 0 for other ranks'."""
        whole = scores.new_zeros(len(scores), len(self.versions))
        return whole.index_copy(1, self.target_order, scores)

    @functools.cached_property
    def branches(self) -> Branches:
        """Linear attention follows these branches, which are those of the whole pack."""
        return Branches.of(self.pack, self.tokens.device)


def micro_batches(
    share: RoundShare, config: Config, needs: Needs, model: Architecture, flash: bool
) -> list[MicroBatch]:
    """Make a micro-batch of each of the share's packs. That of an empty pack has no targets."""
    return [_build(sequences, share, config, needs, model, flash) for sequences in share.packs]


def _build(
    sequences: list[TrainingSequence],
    share: RoundShare,
    config: Config,
    needs: Needs,
    model: Architecture,
    flash: bool,
) -> MicroBatch:
    device = torch.device(config.run.device)
    packed = _pack_evenly([x.inputs(model) for x in sequences], config, needs.shares_prefixes)
    part = (parallel_state.get_context_parallel_rank(), config.learner.context_parallel)
    ours = places_of(len(packed.tokens), *part)
    local_place = np.full(len(packed.tokens), -1)
    local_place[ours] = np.arange(len(ours))

    responses = [sequence.response for sequence in sequences]
    places = [
        local_place[path[len(sequence.prompt) - 1 :][: len(sequence.response.tokens)]]
        for sequence, path in zip(sequences, packed.paths, strict=False)
    ]

    def sampled(values: Sequence) -> np.ndarray:
        """Spread a value or an array for each response over that response's sampled tokens."""
        pieces = [np.empty(0, np.int64)]
        for response, value in zip(responses, values, strict=True):
            pieces.append(np.broadcast_to(value, len(response.tokens))[response.loss_mask])
        return np.concatenate(pieces)

    def on_device(values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(values).to(device, dtype)

    target_places = sampled(places)  # -1 where another rank has the predicting token
    order = target_places.argsort(kind="stable")[np.count_nonzero(target_places < 0) :]
    predictors, counts = np.unique(target_places[order], return_counts=True)
    ids = sampled([response.tokens for response in responses])
    _, group_numbers = np.unique([sequence.group for sequence in sequences], return_inverse=True)
    # These go in one copy, because the host waits for the device at each.
    target_ids, target_responses, target_groups = on_device(
        np.stack([ids, sampled(response_numbers(sequences)), sampled(group_numbers.tolist())])
    )
    streams = [stream_in(share, stream) for stream in needs.streams if stream.travels]
    for_loss = [x for x in streams if needs.loss_may_read_layers or not x.is_by_layer]
    return MicroBatch(
        responses=responses,
        pack=packed,
        image_tokens={image.key: image.tokens for x in sequences for image in x.images},
        tokens=on_device(packed.tokens[ours]),
        positions=on_device(packed.positions[ours]),
        input_streams={
            stream.name: on_device(_at_inputs(stream, sequences, packed, model)[ours])
            for stream in streams
            if stream.is_read_by_model
        },
        first_layer=share.layers[0],
        layout=layout_of(packed, device, *part, flash=flash),
        predictors=on_device(predictors),
        targets=Targets.of(ids[order], counts, device),
        target_order=on_device(order),
        target_ids=target_ids,
        target_responses=target_responses,
        target_groups=target_groups,
        target_streams={x.name: on_device(_at_targets(x, sequences, model)) for x in for_loss},
        advantages=on_device(sampled(list(map(_advantages_of, responses))), torch.float32),
        versions=on_device(sampled([x.versions for x in responses]), torch.long),
        sampler_logprobs=on_device(sampled([x.logprobs for x in responses]), torch.float32),
    )


def _advantages_of(response: Trajectory) -> float | np.ndarray:
    stream = token_advantages.STREAM
    return stream.numbers_of(response) if stream.name in response.streams else response.advantage


def _pack_evenly(inputs: list[np.ndarray], config: Config, share: bool) -> Pack:
    """Pad the pack for sequence and context parallelism, where no token that counts can see it."""
    settings = config.learner
    multiple = settings.tensor_parallel
    if settings.context_parallel > 1:
        multiple *= 2 * settings.context_parallel
    inputs = inputs or [np.zeros(1, np.int32)]
    packed = pack(inputs, share)
    while padding := -len(packed.tokens) % multiple:
        inputs[-1] = np.pad(inputs[-1], (0, padding))
        packed = pack(inputs, share)
    return packed


def _at_inputs(
    stream: Stream, sequences: list[TrainingSequence], packed: Pack, model: Architecture
) -> np.ndarray:
    """Return the stream's value for each token of the pack."""
    values = stream.blank(len(packed.tokens), stream.shape_for(model))
    for sequence, path in zip(sequences, packed.paths, strict=False):
        own = stream.values_of(sequence.response, len(sequence.prompt), model)
        values[path[: len(own) - 1]] = own[:-1]
    return values


def _at_targets(
    stream: Stream, sequences: list[TrainingSequence], model: Architecture
) -> np.ndarray:
    """Return the stream's value for each sampled token, one response after the other."""
    pieces = [stream.blank(0, stream.shape_for(model))]
    for sequence in sequences:
        own = stream.values_of(sequence.response, len(sequence.prompt), model)
        pieces.append(own[len(sequence.prompt) :][sequence.response.loss_mask])
    return np.concatenate(pieces)
