"""This rule finds a source whose groups all fail, among other sources that keep a run going."""

from collections import defaultdict
from collections.abc import Iterable

from asyncrl.trajectory import Group

REPEATS = 4  # A source may fail this many times `faults.max_repeats` groups in a row.


class BrokenSources:
    """A source's groups count in the order of their admission, as in `FailureRate`."""

    def __init__(self, max_repeats: int) -> None:
        self.limit = REPEATS * max_repeats
        self._last_success: dict[int, int] = {}  # by source: the greatest id that was scored
        self._failed: dict[int, list[int]] = defaultdict(list)  # by source: the ids above that

    def add_success(self, group: Group) -> None:
        source = group.prompt.source_number
        last = self._last_success[source] = max(group.id, self._last_success.get(source, -1))
        if source in self._failed:
            self._failed[source] = [number for number in self._failed[source] if number > last]

    def add_failure(self, group: Group) -> None:
        if group.id > self._last_success.get(group.prompt.source_number, -1):
            self._failed[group.prompt.source_number].append(group.id)

    def first_broken(self, in_flight: Iterable[Group]) -> int | None:
        """Return the number of a source that has failed too often with nothing in between."""
        suspects = {source for source, ids in self._failed.items() if len(ids) >= self.limit}
        suspects_in_flight = [x for x in in_flight if x.prompt.source_number in suspects]
        for source in sorted(suspects):
            ids = sorted(self._failed[source])[: self.limit]
            # Failures often end first, so a group among them that is still running may succeed.
            running = (x.id for x in suspects_in_flight if x.prompt.source_number == source)
            if not any(self._last_success.get(source, -1) < x < ids[-1] for x in running):
                return source
        return None
