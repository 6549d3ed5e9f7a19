"""Equally many packs, and about equally many tokens, for each of several ranks."""

import bisect
from collections.abc import Sequence

import numpy as np

from asyncrl.packing.pack import pack, split


def deal(
    sequences: Sequence[np.ndarray], budget: int, share: bool, ranks: int
) -> list[list[list[int]]]:
    """For each rank its packs, as indices of sequences. A pack is empty if there are too few."""
    packs = split(sequences, budget, share)
    if ranks == 1:
        return [packs]
    each = -(-len(packs) // ranks)
    # The smallest budget that needs no more passes spreads the tokens most evenly.
    smallest = bisect.bisect_left(
        range(budget), True, key=lambda size: len(split(sequences, size, share)) <= each * ranks
    )
    sized = [
        (len(pack([sequences[index] for index in chosen], share).tokens), chosen)
        for chosen in split(sequences, smallest, share)
    ]
    hands: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, chosen in sorted(sized, reverse=True):
        with_room = [rank for rank in range(ranks) if len(hands[rank]) < each]
        lightest = min(with_room, key=loads.__getitem__)
        hands[lightest].append(chosen)
        loads[lightest] += size
    return [hand + [[] for _ in range(each - len(hand))] for hand in hands]
