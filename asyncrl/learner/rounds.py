"""What all ranks do next. Rank 0 decides it from the queue's messages, and tells the others."""

import time

import torch
import torch.distributed as dist
from msgspec import Struct

from asyncrl.config import Config
from asyncrl.config.algo import needs_every_response
from asyncrl.config.schedule import round_tokens
from asyncrl.metrics.spans import pass_size
from asyncrl.trajectory import Group
from asyncrl.wire import messages as m
from asyncrl.wire.codec import pack, unpack
from asyncrl.wire.sockets import Connection

IDLE_S = 0.1  # even an idle rank 0 sends rounds, so that no rank waits in a collective for long


class Round(Struct):
    groups: list[Group] = []
    closes_step: bool = False
    seconds_since_save: float = 0.0  # on rank 0's clock, so that all ranks decide alike
    released: list[int] = []  # versions
    retune: m.Retune | None = None
    halt: m.Halt | None = None


class RoundPlanner:
    def __init__(self, config: Config, queue: Connection) -> None:
        settings = config.learner
        self.last_save = time.monotonic()
        self._passes_all, self._shares = needs_every_response(config.algo), settings.shares
        self._queue = queue
        self._seats = config.batch.prompts
        self._free_seats = self._seats
        self._backlog: list[Group] = []
        self._is_pipelined = settings.pipeline_parallel > 1
        self._round_tokens = round_tokens(settings)

    @property
    def has_work(self) -> bool:
        return self._ready_count() > 0

    def next_round(self) -> Round:
        planned = Round()
        for message in self._queue.receive(0 if self.has_work else IDLE_S):
            if isinstance(message, m.Train):
                self._backlog.append(message.group)
            elif isinstance(message, m.Release):
                planned.released.append(message.version)
            elif isinstance(message, m.Retune):
                planned.retune = message
            elif isinstance(message, m.Halt):
                return Round(halt=message)
        count = self._ready_count()
        planned.groups, self._backlog = self._backlog[:count], self._backlog[count:]
        self._free_seats -= sum(group.takes_seat for group in planned.groups)
        if self._free_seats == 0:
            self._free_seats = self._seats
            planned.closes_step = True
            planned.seconds_since_save = time.monotonic() - self.last_save
        return planned

    def size_of(self, group: Group) -> tuple[int, float]:
        lengths = [len(x.tokens) for x in group.trajectories if x.advantage or self._passes_all]
        return pass_size(len(group.prompt.tokens), lengths, self._shares)

    def _ready_count(self) -> int:
        """How many groups make the next round. It has a limit, since a stop waits for its end."""
        tokens = 0
        for count, group in enumerate(self._backlog, start=1):
            tokens += self.size_of(group)[0]
            if tokens >= self._round_tokens:
                return count
        # Each round drains the pipeline, so a pipeline waits for a full one unless it is the last.
        is_last = sum(group.takes_seat for group in self._backlog) == self._free_seats
        return len(self._backlog) if is_last or not self._is_pipelined else 0


def share_round(planned: Round | None, group: dist.ProcessGroup) -> Round:
    """Rank 0 passes its plan, and the others None."""
    if group.size() == 1 and planned is not None:
        return planned
    content = bytearray(pack(planned))
    size = torch.tensor(len(content))
    dist.broadcast(size, src=0, group=group)
    if planned is None:
        content = bytearray(int(size))
    dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), src=0, group=group)
    return planned or unpack(bytes(content), Round)
