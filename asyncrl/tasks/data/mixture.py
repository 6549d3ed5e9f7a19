"""A mixture decides which row comes next. The count of earlier draws is its whole cursor."""

import math

import numpy as np

WEIGHT_STEPS = 10_000  # weights are honoured to one part in this many


class Mixture:
    """Sources take turns in a fixed, evenly spread pattern. Each goes through its own epochs."""

    def __init__(self, sizes: list[int], weights: list[float | None], seed: int) -> None:
        self._sizes, self._seed = sizes, seed
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # by source: an epoch, and its order
        self._quotas = _quotas(sizes, weights)
        turns = [np.arange(quota) for quota in self._quotas]
        times = np.concatenate([(own + 0.5) / len(own) for own in turns])
        order = np.argsort(times, kind="stable")
        self._sources = np.repeat(np.arange(len(sizes)), self._quotas)[order]
        self._turns = np.concatenate(turns)[order]

    def draw(self, count: int) -> tuple[int, int, int]:
        """Return the source, its epoch and the row's place in it, after `count` other draws."""
        cycles, place = divmod(count, len(self._sources))
        source = int(self._sources[place])
        earlier = cycles * self._quotas[source] + int(self._turns[place])
        epoch, place = divmod(earlier, self._sizes[source])
        if self._orders.get(source, (-1,))[0] != epoch:
            # NumPy promises that RandomState's numbers never change, and a resume depends on that.
            shuffler = np.random.RandomState([self._seed, epoch, source])
            self._orders[source] = epoch, shuffler.permutation(self._sizes[source])
        return source, epoch, int(self._orders[source][1][place])


def _quotas(sizes: list[int], weights: list[float | None]) -> list[int]:
    """Return how often each source is drawn in one cycle of the pattern."""
    quotas = sizes
    if any(weight is not None for weight in weights):
        filled = [weight or 1.0 for weight in weights]
        quotas = [max(1, round(WEIGHT_STEPS * weight / sum(filled))) for weight in filled]
    common = math.gcd(*quotas)
    return [quota // common for quota in quotas]
