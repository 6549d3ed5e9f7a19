"""Lay sequences out as a prefix tree.

Each sequence adds only the tokens that follow its common prefix with the sequence before it. In
sorted order that shares all that can be shared: a system prompt, a group's prompt, and responses
that begin alike. A causal model computes the same for a shared token in every sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Attention gives each sequence its own copy of a shared prefix's keys and values. So that those
# copies cannot outgrow the memory, a pack has at most this many keys for each token of its budget.
KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class Pack:
    tokens: np.ndarray
    positions: np.ndarray  # of each token within its sequences
    paths: list[np.ndarray]  # for each sequence, where its tokens stand in the pack
    added: list[int]  # for each sequence, how many tokens at its end it added to the pack


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def sharing_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Indices in an order that puts sequences with a common prefix next to each other."""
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
    sequences: Sequence[np.ndarray], budget: int, share: bool = True, most_keys: int | None = None
) -> list[list[int]]:
    """Sort sequences into packs of at most `budget` tokens. A longer one gets a pack to itself."""
    packs: list[list[int]] = []
    size = keys = 0
    most_keys = most_keys or KEYS_PER_TOKEN * budget
    for index in sharing_order(sequences):
        sequence = sequences[index]
        shared = common_prefix(sequences[packs[-1][-1]], sequence) if packs and share else 0
        new = len(sequence) - shared
        if packs and size + new <= budget and keys + len(sequence) <= most_keys:
            packs[-1].append(index)
            size += new
            keys += len(sequence)
        else:
            packs.append([index])
            size = keys = len(sequence)
    return packs
