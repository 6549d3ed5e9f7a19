"""The restarts that count against `faults.max_restarts`, until steady progress forgives them."""

from typing import NamedTuple

from asyncrl.config.schema import FaultSettings

FORGIVEN_AFTER_STEPS = 10


class Restart(NamedTuple):
    team: str | None  # None: the learner and the queue, which restart together
    error: str
    time: float
    furthest_step: int


class RestartBudget:
    """Each replica and teacher has its own budget, so that more of them make a run no frailer."""

    def __init__(self, settings: FaultSettings) -> None:
        self._steady_s = settings.stall_s
        self._standing: list[Restart] = []
        self._now = 0.0
        self._furthest_step = 0

    def note_progress(self, now: float, step: int) -> None:
        """Forgive old restarts. Steps that are only made again after a restart are no progress."""
        self._now, self._furthest_step = now, max(self._furthest_step, step)
        self._standing = [
            restart
            for restart in self._standing
            if now < restart.time + self._steady_s
            or self._furthest_step < restart.furthest_step + FORGIVEN_AFTER_STEPS
        ]

    def spend(self, team: str | None, error: str) -> None:
        self._standing.append(Restart(team, error, self._now, self._furthest_step))

    def errors_of(self, team: str | None) -> list[str]:
        """List the error behind each restart that is not yet forgiven, oldest first."""
        return [restart.error for restart in self._standing if restart.team == team]
