"""This module gives access to a prepared source's rows by their numbers in its files."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import IO

import numpy as np

from asyncrl.tasks.data.rows import Row


class SourceRows(Mapping[int, Row]):
    """A row is read only when it is asked for. The numbers of skipped rows are missing."""

    def __init__(self, file: IO[bytes], index: np.ndarray) -> None:
        self._file, self._index = file, index

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        return np.ascontiguousarray(self._index["row"])  # NumPy would copy it for each search.

    def place_of(self, number: object) -> int | None:
        """Return the row's place among the usable rows, or None if it is not one of them."""
        if not isinstance(number, Integral) or not 0 <= int(number) <= int(self._numbers[-1]):
            return None
        place = int(np.searchsorted(self._numbers, int(number)))
        return place if self._numbers[place] == number else None

    def number_at(self, place: int) -> int:
        return int(self._numbers[place])

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._numbers)

    def __contains__(self, number: object) -> bool:
        return self.place_of(number) is not None

    def __getitem__(self, number: int) -> Row:
        if (place := self.place_of(number)) is None:
            raise KeyError(number)
        entry = self._index[place]
        return json.loads(os.pread(self._file.fileno(), entry["size"], entry["start"]))
