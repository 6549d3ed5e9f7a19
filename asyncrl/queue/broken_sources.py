"""This rule finds a source whose groups all fail, among other sources that keep a run going."""

import math
from collections import defaultdict
from collections.abc import Iterable

from asyncrl.trajectory import Group

REPEATS = 4  # A broken source has failed this many times `faults.max_repeats` groups in a row.


class BrokenSources:
    """A source's groups count in the order of their admission, as in `FailureRate`.

    One short outage can fail hundreds of groups in a large step. So the failures must also be
    spread over `max_repeats` steps.
    """

    def __init__(self, max_repeats: int) -> None:
        self._max_repeats, self._steps = max_repeats, 0
        self._last_success: dict[int, int] = {}  # by source: the greatest id that was scored
        # For each source, this maps each id above that one to the step in which its group failed.
        self._failed: dict[int, dict[int, int]] = defaultdict(dict)

    def add_success(self, group: Group) -> None:
        source = group.prompt.source_number
        last = self._last_success[source] = max(group.id, self._last_success.get(source, -1))
        if source in self._failed:
            self._failed[source] = {x: step for x, step in self._failed[source].items() if x > last}

    def add_failure(self, group: Group) -> None:
        if group.id > self._last_success.get(group.prompt.source_number, -1):
            self._failed[group.prompt.source_number][group.id] = self._steps

    def step_ended(self, in_flight: Iterable[Group]) -> tuple[int, int] | None:
        """If a source is broken, return its number, and how many of its groups failed in a row."""
        self._steps += 1
        limit, groups = REPEATS * self._max_repeats, list(in_flight)
        for source in sorted(x for x, failed in self._failed.items() if len(failed) >= limit):
            # Failures often end first, so a group among them that is still running may succeed.
            own = (group.id for group in groups if group.prompt.source_number == source)
            end = min((x for x in own if x > self._last_success.get(source, -1)), default=math.inf)
            steps = [step for number, step in self._failed[source].items() if number < end]
            if len(steps) >= limit and len(set(steps)) >= self._max_repeats:
                return source, len(steps)
        return None
