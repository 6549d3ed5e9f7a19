"""Equally many packs, and about equally many tokens, for each of several ranks."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from asyncrl.models.packing.pack import KEYS_PER_TOKEN, pack, split


def deal(
    sequences: Sequence[np.ndarray], budget: int, share: bool, ranks: int
) -> list[list[list[int]]]:
    """For each rank its packs, as indices of sequences. A pack is empty if there are too few."""
    packs_of = functools.partial(split, sequences, share=share, most_keys=KEYS_PER_TOKEN * budget)
    packs = packs_of(budget)
    if ranks == 1:
        return [packs]
    each = -(-len(packs) // ranks)
    # The smallest budget that needs no more passes spreads the tokens most evenly.
    smallest = bisect.bisect_left(
        range(budget), True, key=lambda size: len(packs_of(size)) <= each * ranks
    )
    sized = [
        (len(pack([sequences[index] for index in chosen], share).tokens), chosen)
        for chosen in packs_of(smallest)
    ]
    hands: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, chosen in sorted(sized, reverse=True):
        with_room = [rank for rank in range(ranks) if len(hands[rank]) < each]
        lightest = min(with_room, key=loads.__getitem__)
        hands[lightest].append(chosen)
        loads[lightest] += size
    return [hand + [[] for _ in range(each - len(hand))] for hand in hands]
