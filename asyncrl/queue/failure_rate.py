"""The rule that tells a few bad rows from a reward or an environment that is broken.

Groups are counted in the order of their admission, and not of their ending. Those that fail at
once end before all others, and those that time out end after them, so either kind ends in a row.
"""

import bisect

PROMPTS_IN_A_SMALL_STEP = 10
REMEMBERED = 2**17  # each of the two lists keeps at most this many groups


class FailureRate:
    """The rate is too high once `limit` groups have failed among `window` neighbouring ones.

    In a small step, that is `max_repeats` in a row. A larger step draws more groups, and chance
    alone would give it such a streak. So its window grows with it, and about half must fail.
    """

    def __init__(self, max_repeats: int, prompts: int) -> None:
        allowance = (max_repeats - 1) * ((prompts - 1) // PROMPTS_IN_A_SMALL_STEP)
        self.limit, self.window = max_repeats + allowance, max_repeats + 2 * allowance
        self._failed: list[int] = []  # this list and the next hold sorted group numbers
        self._unjudged: list[int] = []

    def leave_out(self, group: int) -> None:
        """Take a group out of the order, because it ended before it could fail or succeed."""
        bisect.insort(self._unjudged, group)
        del self._unjudged[:-REMEMBERED]

    def add_failure(self, group: int) -> int | None:
        """If the rate is now too high, return among how many groups `limit` have failed.

        A group that is still running counts as a success, so none has to be waited for.
        """
        failed = self._failed
        del failed[: -max(REMEMBERED, self.limit)]
        place = bisect.bisect(failed, group)
        failed.insert(place, group)
        starts = range(max(0, place - self.limit + 1), min(place, len(failed) - self.limit) + 1)
        spans = [self._span(failed[start], failed[start + self.limit - 1]) for start in starts]
        return min(spans) if spans and min(spans) <= self.window else None

    def _span(self, first: int, last: int) -> int:
        left_out = bisect.bisect(self._unjudged, last) - bisect.bisect(self._unjudged, first)
        return last - first + 1 - left_out
