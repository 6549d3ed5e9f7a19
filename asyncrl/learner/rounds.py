"""What all ranks do next. Rank 0 decides it from the queue's messages, and tells the others."""

import time

import torch
import torch.distributed as dist
from msgspec import Struct

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.learner.bound import check_bound
from asyncrl.queue.scheduler.rounds import RoundRule, pass_size
from asyncrl.trajectory import Group
from asyncrl.wire import messages as m
from asyncrl.wire.codec import pack, unpack
from asyncrl.wire.sockets import Connection

IDLE_S = 0.1  # even an idle rank 0 sends rounds, so that no rank waits in a collective for long


class Round(Struct):
    """One turn of every rank's loop: the groups to train on, and what else to do."""

    groups: list[Group] = []
    closes_step: bool = False
    seconds_since_save: float = 0.0  # on rank 0's clock, so that all ranks decide alike
    released: list[int] = []  # versions
    retune: m.Retune | None = None
    halt: m.Halt | None = None


class RoundCollector:
    """Collects the queue's messages on rank 0, and cuts the groups among them into rounds."""

    def __init__(self, config: Config, queue: Connection) -> None:
        self.last_save = time.monotonic()
        self._needs = needs_of(config)
        self._queue = queue
        self._seats = config.batch.prompts
        self._free_seats = self._seats
        self._backlog: list[Group] = []
        self._rule = RoundRule.of(config.learner)

    @property
    def has_work(self) -> bool:
        return self._ready_count() > 0

    def next_round(self, version: int) -> Round:
        """Return the next round for the weights of `version`, with its tokens' lags checked."""
        this_round = Round()
        for message in self._queue.receive(0 if self.has_work else IDLE_S):
            if isinstance(message, m.Train):
                self._backlog.append(message.group)
            elif isinstance(message, m.Release):
                this_round.released.append(message.version)
            elif isinstance(message, m.Retune):
                this_round.retune = message
            elif isinstance(message, m.Halt):
                this_round.halt = message  # a later one names a model to write, so it wins
        if this_round.halt:
            return Round(halt=this_round.halt)
        count = self._ready_count()
        this_round.groups, self._backlog = self._backlog[:count], self._backlog[count:]
        check_bound(this_round.groups, version)
        self._free_seats -= sum(group.takes_seat for group in this_round.groups)
        if self._free_seats == 0:
            self._free_seats = self._seats
            this_round.closes_step = True
            this_round.seconds_since_save = time.monotonic() - self.last_save
        return this_round

    def size_of(self, group: Group) -> tuple[int, float]:
        """Count the tokens that a group's pass computes, and the pairs of them that attend."""
        lengths = [len(x.tokens) for x in group.trajectories if self._needs.needs_pass(x.advantage)]
        return pass_size(len(group.prompt.tokens), lengths, self._needs.shares_prefixes)

    def _ready_count(self) -> int:
        ends_step = sum(group.takes_seat for group in self._backlog) == self._free_seats
        tokens = (self.size_of(group)[0] for group in self._backlog)
        return self._rule.groups_in_next_round(tokens, ends_step)


def share_round(this_round: Round | None, group: dist.ProcessGroup) -> Round:
    """Rank 0 passes the round, and the others None."""
    if group.size() == 1 and this_round is not None:
        return this_round
    content = bytearray(pack(this_round))
    size = torch.tensor(len(content))
    dist.broadcast(size, src=0, group=group)
    if this_round is None:
        content = bytearray(int(size))
    dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), src=0, group=group)
    return this_round or unpack(bytes(content), Round)
