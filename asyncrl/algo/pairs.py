"""This module chooses the pairs of a group's responses that a preference loss trains on."""

from collections.abc import Sequence

from asyncrl.trajectory import Trajectory


def pairs_of(responses: Sequence[Trajectory]) -> list[tuple[int, int]]:
    """Pair the best response with the worst, the second best with the second worst, and so on.

    A pair holds two places in the group, the preferred one first. Ties are left out.
    """
    rewards = {place: x.reward or 0.0 for place, x in enumerate(responses) if x.sampled}
    ranked = sorted(rewards, key=lambda place: -rewards[place])
    pairs = zip(ranked, reversed(ranked), strict=True)
    return [(better, worse) for better, worse in pairs if rewards[better] > rewards[worse]]


def sides_of(responses: Sequence[Trajectory]) -> list[float]:
    """Give 1 to each preferred response, -1 to each rejected one, and 0 to those in no pair."""
    sides = [0.0] * len(responses)
    for preferred, rejected in pairs_of(responses):
        sides[preferred], sides[rejected] = 1.0, -1.0
    return sides
