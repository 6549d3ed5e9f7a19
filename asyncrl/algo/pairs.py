"""This module chooses the pairs of a group's responses that a preference loss trains on."""

from collections.abc import Sequence

from msgspec.structs import replace

from asyncrl.algo.streams import token_advantages
from asyncrl.trajectory import Trajectory


def pairs_of(responses: Sequence[Trajectory]) -> list[tuple[int, int]]:
    """Pair the best response with the worst, the second best with the second worst, and so on.

    A pair holds two places in the group, the preferred one first. A pair is left out if its rewards
    are equal, or if a judge compared the two and did not prefer the first.
    """
    rewards = {place: x.reward or 0.0 for place, x in enumerate(responses) if x.sampled}
    ranked = sorted(rewards, key=lambda place: -rewards[place])
    pairs = zip(ranked, reversed(ranked), strict=True)
    return [
        (better, worse)
        for better, worse in pairs
        if rewards[better] > rewards[worse] and worse not in responses[better].failed_to_beat
    ]


def sides_of(responses: Sequence[Trajectory]) -> list[float]:
    """Give 1 to each preferred response, -1 to each rejected one, and 0 to those in no pair."""
    sides = [0.0] * len(responses)
    for preferred, rejected in pairs_of(responses):
        sides[preferred], sides[rejected] = 1.0, -1.0
    return sides


def as_sides(preferred: Trajectory, rejected: Trajectory) -> list[Trajectory]:
    """Copy a pair with the advantages 1 and -1, since its group may date from another loss."""
    return [_with_advantage(preferred, 1.0), _with_advantage(rejected, -1.0)]


def _with_advantage(response: Trajectory, advantage: float) -> Trajectory:
    streams = dict(response.streams)
    streams.pop(token_advantages.STREAM.name, None)
    further = [_with_advantage(sequence, advantage) for sequence in response.further]
    return replace(response, advantage=advantage, streams=streams, further=further)
