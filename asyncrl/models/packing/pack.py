"""A pack lays sequences out as a prefix tree.

Each sequence adds only the tokens that follow its common prefix with the sequence before it. In
sorted order that shares all that can be shared: a system prompt, a group's prompt, and responses
that begin alike. A causal model computes the same for a shared token in every sequence.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Attention gives each sequence its own copy of a shared prefix's keys and values. So that those
# copies cannot outgrow the memory, a pack has at most this many keys for each token of its budget.
KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class Pack:
    """A pack is one row of tokens, with the path of each sequence through it."""

    tokens: np.ndarray
    positions: np.ndarray  # each token's position within its sequences
    paths: list[np.ndarray]  # for each sequence, where its tokens stand in the pack
    added: list[int]  # for each sequence, how many tokens at its end it added to the pack


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Count the tokens that two sequences start with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def sharing_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return indices in an order that puts sequences with a common prefix next to each other."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def pack(sequences: Sequence[np.ndarray], share: bool = True) -> Pack:
    """Pack sequences in the order given."""
    tokens, positions, paths, added = [], [], [], []
    previous = previous_path = np.empty(0, np.int64)
    size = 0
    for sequence in sequences:
        shared = common_prefix(previous, sequence) if share else 0
        new = len(sequence) - shared
        path = np.concatenate([previous_path[:shared], np.arange(size, size + new)])
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        paths.append(path)
        added.append(new)
        previous, previous_path = sequence, path
        size += new
    return Pack(np.concatenate(tokens).astype(np.int64), np.concatenate(positions), paths, added)


def split(
    sequences: Sequence[np.ndarray],
    budget: int,
    share: bool = True,
    most_keys: int | None = None,
    groups: Sequence[int] | None = None,
) -> list[list[int]]:
    """Sort sequences into packs of at most `budget` tokens, and return each pack's indices.

    `groups` gives each sequence a number, and those with the same number stay in one pack. A
    sequence or a group that is over the budget gets a pack to itself.
    """
    packs: list[list[int]] = []
    size = keys = 0
    most_keys = most_keys or KEYS_PER_TOKEN * budget
    shared = common_prefix if share else lambda first, second: 0
    for indices in _inseparable(sequences, groups):
        members = [sequences[index] for index in indices]
        own_keys = sum(map(len, members))
        own_size = own_keys - sum(itertools.starmap(shared, itertools.pairwise(members)))
        new = own_size - (shared(sequences[packs[-1][-1]], members[0]) if packs else 0)
        if packs and size + new <= budget and keys + own_keys <= most_keys:
            packs[-1] += indices
            size += new
            keys += own_keys
        else:
            packs.append(indices)
            size, keys = own_size, own_keys
    return packs


def _inseparable(sequences: Sequence[np.ndarray], groups: Sequence[int] | None) -> list[list[int]]:
    """Return the sets of indices that must each stay in one pack, all in sharing order."""
    together: dict[int, list[int]] = {}
    for index in sharing_order(sequences):
        together.setdefault(index if groups is None else groups[index], []).append(index)
    return list(together.values())
