"""Dealing gives each of several ranks equally many packs, and about equally many tokens."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from asyncrl.models.packing.pack import KEYS_PER_TOKEN, pack, split


def deal(
    sequences: Sequence[np.ndarray],
    budget: int,
    share: bool,
    ranks: int,
    groups: Sequence[int] | None = None,
) -> list[list[list[int]]]:
    """Return each rank's packs, as indices of sequences. A pack is empty if there are too few.

    Sequences with the same number in `groups` stay in one pack, and so on one rank.
    """
    packs_of = functools.partial(
        split, sequences, share=share, most_keys=KEYS_PER_TOKEN * budget, groups=groups
    )
    packs = packs_of(budget)
    if ranks == 1:
        return [packs]
    packs_each = -(-len(packs) // ranks)
    # The smallest budget that needs no more passes spreads the tokens most evenly.
    smallest = bisect.bisect_left(
        range(budget), True, key=lambda size: len(packs_of(size)) <= packs_each * ranks
    )
    sized = [
        (len(pack([sequences[index] for index in chosen], share).tokens), chosen)
        for chosen in packs_of(smallest)
    ]
    packs_by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, chosen in sorted(sized, reverse=True):
        with_room = [rank for rank in range(ranks) if len(packs_by_rank[rank]) < packs_each]
        lightest = min(with_room, key=loads.__getitem__)
        packs_by_rank[lightest].append(chosen)
        loads[lightest] += size
    return [dealt + [[] for _ in range(packs_each - len(dealt))] for dealt in packs_by_rank]
