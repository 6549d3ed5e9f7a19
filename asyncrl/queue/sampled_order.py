"""This module lets the class that `data.sampler` names choose the rows.

A checkpoint holds the sampler's last good state, and the calls that it has had since. So a run can
save its exact place even after the sampler has failed or blocked, and a resume repeats those calls.
"""

import contextlib
import json
import reprlib
import traceback
from collections.abc import Callable
from typing import Any

from asyncrl.config import Config
from asyncrl.config.live import SourceWeights
from asyncrl.errors import RunError
from asyncrl.queue.cursor import DataCursor, GroupResult
from asyncrl.queue.order import DrawnRow, RowOrder
from asyncrl.tasks.data.source_rows import SourceRows
from asyncrl.tasks.envs.own_thread import OwnThread
from asyncrl.tasks.user_code import import_name
from asyncrl.trajectory import Ints

REQUIRED_METHODS = ("choose", "state_dict", "load_state_dict")
MOST_LATER_CALLS = 100_000  # After so many calls the state is taken, even if no checkpoint is due.
MOST_TOO_LONG = 1000  # So many choices in a row of rows that proved too long end the run.


class SampledOrder(RowOrder):
    """A row's epoch is the number of times that the sampler chose the row before."""

    def __init__(self, sources: dict[str, SourceRows], config: Config) -> None:
        super().__init__(sources)
        self._config, self._thread = config, OwnThread()
        self._sampler: Any = None
        self._too_long: set[tuple[int, int]] = set()  # Each is a source's number and a row.
        self._too_long_in_a_row = 0

    def go_on_from(self, cursor: DataCursor) -> None:
        """Make the sampler and take it to this place, or raise `RunError`."""
        super().go_on_from(cursor)
        never = [Ints([0] * len(rows)) for rows in self._sources.values()]
        self._cursor.times_drawn = list(map(Ints, cursor.times_drawn)) or never
        self._cursor.later_calls = cursor.later_calls.copy()
        self._cursor.observed = cursor.observed.copy()
        kind = import_name("data.sampler", str(self._config.data.sampler))
        if missing := [x for x in REQUIRED_METHODS if not callable(getattr(kind, x, None))]:
            raise RunError(
                f"data.sampler must be a class with the methods {', '.join(REQUIRED_METHODS)}, "
                f"and {self._config.data.sampler} lacks {', '.join(missing)}."
            )
        sources, seed = dict(self._sources), self._config.run.seed
        self._sampler = self._call(
            "__init__(sources, seed)", lambda: kind(sources, seed), "start_s"
        )
        if (state := cursor.sampler_state) is not None:
            load = self._sampler.load_state_dict
            self._call("load_state_dict(state)", lambda: load(json.loads(state)), "start_s")
        for result in cursor.later_calls:
            if result is None:
                self._call("choose()", self._sampler.choose)
            else:
                self._observe(result)

    def cursor(self) -> DataCursor:
        if self.failure is None:
            with contextlib.suppress(RunError):  # `failure` reports it.
                state = self._call("state_dict()", lambda: _as_json(self._sampler.state_dict()))
                self._cursor.sampler_state, self._cursor.later_calls = state, []
        return self._cursor

    def set_weights(self, weights: SourceWeights) -> None:
        assert not weights, "The settings refuse weights beside a sampler."

    def group_ended(self, result: GroupResult) -> None:
        choice = result.source_number, result.row
        if result.fate == "prompt_too_long":
            self._too_long.add(choice)
        if choice in self._cursor.observed:
            self._cursor.observed.remove(choice)
            return
        self._cursor.later_calls.append(result)  # If the call fails, a resume makes it again.
        if self.failure is None:
            with contextlib.suppress(RunError):
                self._observe(result)
        if len(self._cursor.later_calls) >= MOST_LATER_CALLS:
            self.cursor()

    def close(self) -> None:
        self._thread.close()

    def _new_row(self) -> DrawnRow:
        if self.failure is not None:
            raise RunError(self.failure)
        number, place = self._find(self._call("choose()", self._sampler.choose))
        self._cursor.later_calls.append(None)
        counts = self._cursor.times_drawn[number]
        counts[place] += 1
        return DrawnRow(number, counts[place] - 1, place)

    def _find(self, choice: Any) -> tuple[int, int]:
        """Return the number of the chosen source, and the chosen row's place in it."""
        if not isinstance(choice, tuple | list) or len(choice) != 2:
            raise self._bad(choice, "It must return a source's name and a row's number.")
        name, row = choice
        if not isinstance(name, str) or name not in self._sources:
            raise self._bad(choice, f"The sources are named {', '.join(self._names)}.")
        if (place := self._sources[name].place_of(row)) is None:
            raise self._bad(
                choice,
                "That source has no such row, or the row was skipped as too long. The usable "
                "numbers are the keys of sources[name].",
            )
        number = self._names.index(name)
        is_too_long = (number, row) in self._too_long
        self._too_long_in_a_row = self._too_long_in_a_row + 1 if is_too_long else 0
        if self._too_long_in_a_row >= MOST_TOO_LONG:
            raise self._bad(
                choice, f"Its last {MOST_TOO_LONG} choices were all known to be prompt_too_long."
            )
        return number, place

    def _observe(self, result: GroupResult) -> None:
        if observe := getattr(self._sampler, "observe", None):
            told = self._names[result.source_number], result.row, list(result.rewards), result.fate
            self._call("observe(source, row, rewards, fate)", lambda: observe(*told))

    def _call(self, method: str, work: Callable[[], Any], limit: str = "stall_s") -> Any:
        """A call gets half of this limit in `faults`, which leaves the run the time to save."""
        seconds, future = getattr(self._config.faults, limit) / 2, self._thread.submit(work)
        try:
            error = future.exception(seconds)
        except TimeoutError:
            problem = f"did not return within {seconds:g} s, which is half of faults.{limit}."
            raise self._fail(method, problem) from None
        if error is not None:
            raise self._fail(method, f"failed:\n{''.join(traceback.format_exception(error))}")
        return future.result()

    def _bad(self, choice: Any, advice: str) -> RunError:
        shortened = reprlib.Repr()
        shortened.maxstring = 200
        return self._fail("choose()", f"returned {shortened.repr(choice)}. {advice}")

    def _fail(self, method: str, problem: str) -> RunError:
        self.failure = f"data.sampler: {method} {problem.strip()}"
        return RunError(self.failure)


def _as_json(state: Any) -> str:
    text = json.dumps(state)
    _check_keys(state)
    return text


def _check_keys(value: Any) -> None:
    """JSON would turn other keys into text, and the sampler would lose them without a word."""
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"The state is saved as JSON, whose keys are text, not {odd[0]!r}.")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)
