"""What all ranks do next. Rank 0 decides it from the queue's messages."""

import time

from msgspec import Struct

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.learner.bound import check_bound
from asyncrl.queue.scheduler.rounds import RoundRule, pass_size
from asyncrl.trajectory import Group
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

IDLE_S = 0.1  # even an idle rank 0 sends rounds, so that no rank waits in a collective for long


class Round(Struct):
    """One turn of every rank's loop: the groups to train on, and what else to do."""

    groups: list[Group] = []
    closes_step: bool = False
    seconds_since_save: float = 0.0  # on rank 0's clock, so that all ranks decide alike
    released: list[int] = []  # the versions whose weights need no longer be kept
    retune: m.Retune | None = None
    halt: m.Halt | None = None


def round_rule(config: Config) -> RoundRule:
    """A supervised step's groups come at once, so it always waits for full rounds."""
    rule = RoundRule.of(config.learner)
    return RoundRule(rule.full_tokens, is_pipelined=True) if config.is_supervised else rule


class RoundCollector:
    """Collects the queue's messages on rank 0, and cuts the groups among them into rounds."""

    def __init__(self, config: Config, queue: Connection) -> None:
        self.last_save = time.monotonic()
        self._needs = needs_of(config)
        self._queue = queue
        self._seats = config.batch.prompts
        self._free_seats = self._seats
        self._backlog: list[Group] = []
        self._backlog_tokens: list[int] = []
        self._next = Round()
        self._rule = round_rule(config)

    @property
    def has_halt(self) -> bool:
        return self._next.halt is not None

    @property
    def has_work(self) -> bool:
        return self._ready_count() > 0

    @property
    def is_decided(self) -> bool:
        """Return True if no group that is yet to come could join the next round."""
        is_full = sum(self._backlog_tokens) >= self._rule.full_tokens
        return is_full or self._ends_step or self.has_halt

    def read(self, timeout_s: float) -> None:
        """Take in the queue's messages. This waits only for the first."""
        for message in self._queue.receive(timeout_s):
            if isinstance(message, m.Train):
                self._backlog.append(message.group)
                self._backlog_tokens.append(self.size_of(message.group)[0])
            elif isinstance(message, m.Release):
                self._next.released.append(message.version)
            elif isinstance(message, m.Retune):
                self._next.retune = message
            elif isinstance(message, m.Halt):
                self._next.halt = message  # a later one names a model to write, so it wins

    def next_round(self, version: int, timeout_s: float = IDLE_S) -> Round:
        """Return the next round for the weights of `version`, with its tokens' lags checked."""
        self.read(0 if self.has_work else timeout_s)
        this_round, self._next = self._next, Round()
        if this_round.halt:
            return Round(halt=this_round.halt)
        count = self._ready_count()
        this_round.groups, self._backlog = self._backlog[:count], self._backlog[count:]
        del self._backlog_tokens[:count]
        check_bound(this_round.groups, version)
        self._free_seats -= sum(group.takes_seat for group in this_round.groups)
        if self._free_seats == 0:
            self._free_seats = self._seats
            this_round.closes_step = True
            this_round.seconds_since_save = time.monotonic() - self.last_save
        return this_round

    def size_of(self, group: Group) -> tuple[int, float]:
        """Count the tokens that a group's pass computes, and the pairs of them that attend."""
        with_pass = [x for x in group.trajectories if self._needs.trains_on(x)]
        lengths = [len(x.tokens) for x in with_pass]
        # What further sequences share is not known here, so each counts with all of its prompt.
        lengths += [len(x.tokens) + len(x.prompt or ()) for each in with_pass for x in each.further]
        return pass_size(len(group.prompt.tokens), lengths, self._needs.shares_prefixes)

    @property
    def _ends_step(self) -> bool:
        return sum(group.takes_seat for group in self._backlog) == self._free_seats

    def _ready_count(self) -> int:
        return self._rule.groups_in_next_round(self._backlog_tokens, self._ends_step)
