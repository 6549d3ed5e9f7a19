"""The backlog holds a pool's calls, and decides which of them goes next."""

import heapq
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from asyncrl.tasks.workers.calls import CallResult


@dataclass(eq=False)
class Call:
    """A call's future stays pending while it runs, so that a cancellation also ends its retries."""

    job: Any
    group: Hashable
    future: Future[CallResult] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)  # when the call may start, or started
    retries: int = 0

    def __lt__(self, other: "Call") -> bool:
        return self.since < other.since


class Backlog:
    """A backlog serves the groups that hold the fewest workers first, and the oldest of those.

    Finding the next call takes no longer when many wait. The caller does the locking.
    """

    def __init__(self, most_per_group: int) -> None:
        self.running: set[Call] = set()
        self._most_per_group = most_per_group
        self._waiting: OrderedDict[Hashable, deque[Call]] = OrderedDict()
        self._to_retry: list[Call] = []  # a heap

    def add(self, call: Call) -> None:
        self._waiting.setdefault(call.group, deque()).append(call)

    def next_call(self) -> Call | None:
        """Return the call that should start next, if any may, and forget cancelled ones."""
        while self._to_retry and self._to_retry[0].since <= time.monotonic():
            # It goes before the rest of its group, which need not run if it fails for good.
            due = heapq.heappop(self._to_retry)
            self._waiting.setdefault(due.group, deque()).appendleft(due)
        while (call := self._first_in_line()) and call.future.cancelled():
            self._remove_first(call.group)
        return call

    def start(self, call: Call) -> None:
        """Count the call that `next_call` gave as running."""
        self._remove_first(call.group)
        self.running.add(call)
        call.since = time.monotonic()

    def retry(self, call: Call, after_s: float) -> None:
        """Have a failed call run again. Its group goes last, so that it holds up no sound one."""
        call.since, call.retries = time.monotonic() + after_s, call.retries + 1
        heapq.heappush(self._to_retry, call)
        if call.group in self._waiting:
            self._waiting.move_to_end(call.group)

    def take_group(self, group: Hashable) -> list[Call]:
        """Remove and return the calls of this group that are not running."""
        if to_retry := [call for call in self._to_retry if call.group == group]:
            self._to_retry = sorted(call for call in self._to_retry if call.group != group)
        return [*to_retry, *self._waiting.pop(group, ())]

    def take_all(self) -> list[Call]:
        """Remove and return every call, running or not."""
        calls = [*self.running, *self._to_retry]
        calls += [call for waiting in self._waiting.values() for call in waiting]
        self.running, self._to_retry, self._waiting = set(), [], OrderedDict()
        return calls

    def _first_in_line(self) -> Call | None:
        held = Counter(call.group for call in self.running)
        first, fewest = None, self._most_per_group
        for group, waiting in self._waiting.items():
            if held[group] < fewest:
                first, fewest = waiting[0], held[group]
            if fewest == 0:
                break
        return first

    def _remove_first(self, group: Hashable) -> None:
        self._waiting[group].popleft()
        if not self._waiting[group]:
            del self._waiting[group]
