"""An order decides which training row comes next, and keeps the run's place in its data."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from msgspec.structs import replace

from asyncrl.config.live import SourceWeights
from asyncrl.errors import RunError
from asyncrl.queue.cursor import DataCursor, GroupResult
from asyncrl.tasks.data.mixture import Mixture
from asyncrl.tasks.data.source_rows import SourceRows


class DrawnRow(NamedTuple):
    source_number: int
    epoch: int
    place: int  # The rows that were skipped at the start have no place.


class RowOrder(ABC):
    """The queue's core drives an order. It calls `go_on_from` before any other method."""

    def __init__(self, sources: dict[str, SourceRows]) -> None:
        self.failure: str | None = None  # The run must save and end for this reason.
        self.sizes = list(map(len, sources.values()))
        self._sources, self._names = sources, list(sources)
        self._cursor = DataCursor()

    def go_on_from(self, cursor: DataCursor) -> None:
        self._cursor = replace(cursor, redraws=cursor.redraws.copy())

    def cursor(self) -> DataCursor:
        """Return the place for a checkpoint. The caller must pack it before its next call."""
        return self._cursor

    def next_row(self) -> DrawnRow:
        """Draw a row, or raise `RunError` and stay at the same place."""
        weights = self._cursor.weights
        for position, redraw in enumerate(self._cursor.redraws):
            number, name = redraw.source_number, self._names[redraw.source_number]
            if weights and weights[number] == 0:
                continue  # The row waits for as long as its source is paused.
            if (place := self._sources[name].place_of(redraw.row)) is None:
                raise RunError(f"The fork's data lacks row {redraw.row} of {name}.")
            del self._cursor.redraws[position]
            return DrawnRow(number, redraw.epoch, place)
        return self._new_row()

    @abstractmethod
    def set_weights(self, weights: SourceWeights) -> None: ...

    @abstractmethod
    def group_ended(self, result: GroupResult) -> None: ...

    @abstractmethod
    def _new_row(self) -> DrawnRow: ...


class MixedOrder(RowOrder):
    """This order takes rows from the sources by their weights, and from each source in epochs."""

    def __init__(self, sources: dict[str, SourceRows], seed: int, shuffle: bool) -> None:
        super().__init__(sources)
        self._seed, self._shuffle = seed, shuffle
        self._made: Mixture | None = None

    def go_on_from(self, cursor: DataCursor) -> None:
        super().go_on_from(cursor)
        self._made = None

    def set_weights(self, weights: SourceWeights) -> None:
        """Begin a new pattern if the weights are new. Each source goes on within its epoch."""
        cursor = self._cursor
        if weights == cursor.weights:
            return
        if cursor.turn:
            cursor.drawn_before = self._mixture().drawn_after(cursor.turn)
        cursor.weights, cursor.turn, self._made = weights, 0, None

    def group_ended(self, result: GroupResult) -> None:
        """A mixture does not depend on results."""

    def _new_row(self) -> DrawnRow:
        drawn = DrawnRow(*self._mixture().draw(self._cursor.turn))
        self._cursor.turn += 1
        return drawn

    def _mixture(self) -> Mixture:
        if self._made is None:
            cursor = self._cursor
            self._made = Mixture(
                self.sizes, cursor.weights, self._seed, self._shuffle, cursor.drawn_before
            )
        return self._made
