"""A mixture decides which row comes next, while the weights of its sources stay the same."""

import math
from collections.abc import Sequence

import numpy as np

WEIGHT_STEPS = 10_000  # weights are honoured to one part in this many


class Mixture:
    """Sources take turns in a fixed, evenly spread pattern. Each goes through its own epochs."""

    def __init__(
        self,
        sizes: list[int],
        weights: Sequence[float | None],
        seed: int,
        shuffle: bool = True,
        drawn_before: Sequence[int] = (),
    ) -> None:
        """`drawn_before` says how many rows each source gave under earlier weights."""
        self._sizes, self._seed, self._shuffle = sizes, seed, shuffle
        self._before = drawn_before or [0] * len(sizes)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # by source: an epoch, and its order
        self._quotas = _quotas(sizes, weights or [None] * len(sizes))
        turns = [np.arange(quota) for quota in self._quotas]
        times = np.concatenate([(own + 0.5) / len(own) for own in turns])
        order = np.argsort(times, kind="stable")
        self._sources = np.repeat(np.arange(len(sizes)), self._quotas)[order]
        self._turns = np.concatenate(turns)[order]

    def draw(self, count: int) -> tuple[int, int, int]:
        """Return the source, its epoch and the row's place in it, after `count` other draws."""
        cycles, place = divmod(count, len(self._sources))
        source = int(self._sources[place])
        earlier = self._before[source] + cycles * self._quotas[source] + int(self._turns[place])
        epoch, place = divmod(earlier, self._sizes[source])
        if not self._shuffle:
            return source, epoch, place
        if self._orders.get(source, (-1,))[0] != epoch:
            # NumPy promises that RandomState's numbers never change, and a resume depends on that.
            shuffler = np.random.RandomState([self._seed, epoch, source])
            self._orders[source] = epoch, shuffler.permutation(self._sizes[source])
        return source, epoch, int(self._orders[source][1][place])

    def drawn_after(self, count: int) -> tuple[int, ...]:
        """Return how many rows each source has given in all, after `count` draws."""
        cycles, place = divmod(count, len(self._sources))
        in_last_cycle = np.bincount(self._sources[:place], minlength=len(self._sizes)).tolist()
        parts = zip(self._before, self._quotas, in_last_cycle, strict=True)
        return tuple(before + cycles * quota + last for before, quota, last in parts)


def _quotas(sizes: list[int], weights: Sequence[float | None]) -> list[int]:
    """Return how often each source is drawn in one cycle of the pattern."""
    if any(weights):
        filled = [1.0 if weight is None else weight for weight in weights]
        quotas = [max(1, round(WEIGHT_STEPS * x / sum(filled))) if x else 0 for x in filled]
    else:  # Pausing one source leaves the others in proportion to their sizes.
        quotas = [0 if weight == 0 else size for size, weight in zip(sizes, weights, strict=True)]
    common = math.gcd(*quotas)
    return [quota // common for quota in quotas]
