"""Rank 0 cuts a round into shares. A share holds what one stage of one model copy trains on."""

import dataclasses

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.algo.needs import Needs
from asyncrl.algo.pairs import as_sides, pairs_of
from asyncrl.algo.streams import Stream
from asyncrl.config import Config
from asyncrl.models.architecture import Architecture
from asyncrl.models.images import mark_images
from asyncrl.models.packing.balance import deal
from asyncrl.trajectory import Group, Image, Ints, Prompt, Trajectory


class TrainingSequence(Struct, array_like=True):
    """A training sequence is a response, or one of its sequences, that gets a pass."""

    response: Trajectory
    group: int  # the position of the response's group in the round
    prompt: Ints
    images: tuple[Image, ...] = ()
    # An episode's sequences have one number here if the loss is to see them as one response.
    episode: int | None = None

    def inputs(self, model: Architecture) -> np.ndarray:
        """The model is given both, less the last token, which predicts nothing."""
        tokens = np.concatenate([self.prompt, self.response.tokens])
        return mark_images(tokens, self.images, model.image_token)[:-1]


class RoundShare(Struct):
    """Every share of a round has equally many packs, of which some may be empty."""

    packs: list[list[TrainingSequence]]  # one for each micro-batch
    lengths: list[int]  # the tokens with a loss in each of the whole round's responses
    layers: tuple[int, int]  # streams with a value for each layer hold only this range of them


def deal_round(
    groups: list[Group], config: Config, needs: Needs, model: Architecture
) -> list[RoundShare]:
    """Return a share for each data-parallel copy, which holds the streams of all layers."""
    if needs.trains_on_pairs:
        groups = [
            replace(group, trajectories=as_sides(*(group.trajectories[place] for place in pair)))
            for group in groups
            for pair in pairs_of(group.trajectories)
            # A replay lacks the judge's verdicts, and knows a pair that they left out by this.
            if group.trajectories[pair[0]].advantage
        ]
    responses = [(number, x) for number, group in enumerate(groups) for x in group.trajectories]
    lengths = [response.trained for _, response in responses]
    sequences = [
        _sequence_of(
            each, group, groups[group].prompt, number if needs.keeps_episodes_together else None
        )
        for number, (group, response) in enumerate(responses)
        if needs.trains_on(response)
        for each in response.one_for_each_sequence()
        if each.trained
    ]
    packs_by_copy = deal(
        [sequence.inputs(model) for sequence in sequences],
        config.learner.micro_batch_tokens,
        needs.shares_prefixes,
        config.learner.data_parallel,
        _kept_together(sequences, needs),
    )
    return [
        RoundShare([[sequences[x] for x in chosen] for chosen in packs], lengths, (0, model.layers))
        for packs in packs_by_copy
    ]


def _sequence_of(
    response: Trajectory, group: int, prompt: Prompt, episode: int | None
) -> TrainingSequence:
    return TrainingSequence(response, group, response.prompt_in(prompt), prompt.images, episode)


def _kept_together(sequences: list[TrainingSequence], needs: Needs) -> list[int] | None:
    """Give one number to the sequences that must be in one micro-batch."""
    if needs.keeps_groups_together:
        return [sequence.group for sequence in sequences]
    return response_numbers(sequences) if needs.keeps_episodes_together else None


def response_numbers(sequences: list[TrainingSequence]) -> list[int]:
    """Number the responses from 0, as the loss sees them."""
    numbers: dict[int, int] = {}
    keys = (-1 - place if x.episode is None else x.episode for place, x in enumerate(sequences))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def cut_to_layers(
    share: RoundShare, layers: tuple[int, int], needs: Needs, model: Architecture
) -> RoundShare:
    """Take from a share of all layers what a stage with these layers needs."""
    by_layer = [stream for stream in needs.streams if stream.is_by_layer]
    if layers == share.layers or not by_layer:
        return share

    def cut(sequence: TrainingSequence) -> TrainingSequence:
        response = sequence.response
        own = {x.name: x.decode(response, model)[:, slice(*layers)].tobytes() for x in by_layer}
        return replace(sequence, response=replace(response, streams=response.streams | own))

    return RoundShare([list(map(cut, pack)) for pack in share.packs], share.lengths, layers)


def stream_in(share: RoundShare, stream: Stream) -> Stream:
    """Describe a stream as this share holds it."""
    if not stream.is_by_layer:
        return stream
    count = len(range(*share.layers))
    return dataclasses.replace(stream, shape=lambda model: (count, *stream.shape_for(model)[1:]))
