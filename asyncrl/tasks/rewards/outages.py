"""`Outages` decides how long the calls of one service may wait for it, and tells the user."""

import contextlib
from collections.abc import Callable, Hashable
from pathlib import Path

from asyncrl.tasks.rewards.endpoint import RequestFailed

# A wait this long is told. The limit doubles each time, so that a flaky service causes no flood.
FIRST_TOLD_S, ALWAYS_TOLD_S = 3.0, 60.0


class Outages:
    """An outage lasts from a service's first failure until its next success.

    The file `note` shows the run's other replicas, and restarted ones, that it has ever answered.
    """

    def __init__(
        self, name: str, limit_s: float, note: Path | None, say: Callable[[str], None]
    ) -> None:
        self._name, self._limit_s, self._note, self._say = name, limit_s, note, say
        self.quiet_until = 0.0  # the service has asked for no request before this time
        self._has_answered = False
        self._succeeded_at = 0.0
        self._began_at: float | None = None
        self._failed_groups: set[Hashable] = set()  # in this outage
        self._told_wait_began_at: float | None = None
        self._worth_telling_s = FIRST_TOLD_S

    def succeeded(self, now: float) -> None:
        self.showed_life()
        self._succeeded_at = now
        self._end()
        if self._told_wait_began_at is not None and now >= self.quiet_until:
            waited_s, self._told_wait_began_at = now - self._told_wait_began_at, None
            self._say(f"The reward's service {self._name} answers again, after {waited_s:.0f} s.")

    def showed_life(self) -> None:
        if not self._has_answered and self._note:
            with contextlib.suppress(OSError):  # only other replicas need the note
                self._note.touch()
        self._has_answered = True

    def patience_s(
        self, failure: RequestFailed, group: Hashable, asked_at: float, spent_s: float, now: float
    ) -> float:
        """Record a failure that may pass, and return how much longer its call may wait.

        The call was made at `asked_at`, and has been trying for `spent_s`.
        """
        if not self._has_ever_answered():
            return 0.0
        began_at = self._began_at = now if self._began_at is None else self._began_at
        left_s = self._limit_s - max(spent_s, now - began_at)
        if len(self._failed_groups) < 2:
            self._failed_groups.add(group)
        if left_s <= 0:
            self._tell_of_giving_up()
            if self._failed_groups == {group} and self._succeeded_at > asked_at:
                self._end()  # others were served, so the fault lies with this request
            return 0.0
        self.quiet_until = max(self.quiet_until, now + min(failure.retry_after_s or 0, left_s))
        if self.quiet_until - began_at >= self._worth_telling_s:
            self._tell_of_waiting(failure, began_at)
        return left_s

    def why_not_waited_for(self) -> str:
        if self._has_ever_answered():
            return f"It was waited for until reward.outage_s={self._limit_s:g} had passed."
        return "It has never answered, so it is not waited for."

    def _has_ever_answered(self) -> bool:
        with contextlib.suppress(OSError):
            self._has_answered = self._has_answered or bool(self._note and self._note.exists())
        return self._has_answered

    def _end(self) -> None:
        self._began_at = None
        self._failed_groups.clear()

    def _tell_of_waiting(self, failure: RequestFailed, began_at: float) -> None:
        if self._told_wait_began_at is None:
            self._told_wait_began_at = began_at
            self._worth_telling_s = min(2 * self._worth_telling_s, ALWAYS_TOLD_S)
            self._say(f"{failure} The reward waits for up to reward.outage_s={self._limit_s:g}.")

    def _tell_of_giving_up(self) -> None:
        if self._told_wait_began_at is not None:
            self._told_wait_began_at = None
            self._say(
                f"The reward's service {self._name} still fails after "
                f"reward.outage_s={self._limit_s:g}, so the calls that waited for it fail."
            )
