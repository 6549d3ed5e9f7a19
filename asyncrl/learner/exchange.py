"""Rank 0 sends each round to the other ranks. The next round travels while they train on this."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.learner.rounds import IDLE_S, Round, RoundCollector
from asyncrl.learner.setup import from_all_ranks, patient_group
from asyncrl.learner.shares import RoundShare, cut_to_layers, deal_round
from asyncrl.models.architecture import Architecture
from asyncrl.wire.codec import pack, unpack


class RoundHeader(Struct):
    """Every rank gets the whole header."""

    orders: Round  # the round without its groups
    groups: int = 0
    tokens: int = 0
    pairs: float = 0.0  # the number of pairs of tokens in attention
    share_bytes: list[int] = []  # by rank


@dataclass(frozen=True)
class DealtRound:
    header: RoundHeader
    share: RoundShare | None  # None if the round has no groups


class RoundExchange:
    """Every rank has an exchange, and calls its methods alike. Rank 0's has the collector."""

    def __init__(
        self, config: Config, model: Architecture, layers: range, collector: RoundCollector | None
    ) -> None:
        """`layers` are those of this rank's stage."""
        self._config, self._model, self._needs = config, model, needs_of(config)
        self._collector = collector
        self._group = patient_group()  # the exchange's thread needs a process group of its own
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="next-round")
        self._ahead: Future[DealtRound] | None = None
        if parallel_state.is_pipeline_last_stage() and self._needs.loss_may_read_layers:
            layers = range(model.layers)
        place = parallel_state.get_data_parallel_rank(), (layers.start, layers.stop)
        self._places = from_all_ranks(place, self._group)

    @property
    def has_work(self) -> bool:
        """Rank 0 knows whether the next round has groups already."""
        is_dealt = self._ahead is not None and self._ahead.result().share is not None
        return is_dealt or (self._collector is not None and self._collector.has_work)

    def next_round(self, version: int) -> DealtRound:
        ahead, self._ahead = self._ahead, None
        return ahead.result() if ahead else self._exchange(version, IDLE_S)

    @contextlib.contextmanager
    def fetching_ahead(self, this_round: Round, version: int) -> Iterator[None]:
        """Fetch the step's next round meanwhile. Nothing else may use the queue's socket then."""
        if this_round.closes_step or self._group.size() == 1:
            yield
            return
        has_trained = threading.Event()
        self._ahead = self._thread.submit(self._exchange_when_full, version, has_trained)
        try:
            yield
        finally:
            has_trained.set()
        self._ahead.result()

    def _exchange_when_full(self, version: int, has_trained: threading.Event) -> DealtRound:
        """A round that is not full waits, since more groups may come before it is needed."""
        while self._collector and not (self._collector.is_decided or has_trained.is_set()):
            self._collector.read(timeout_s=0.01)
        return self._exchange(version, timeout_s=0)

    def _exchange(self, version: int, timeout_s: float) -> DealtRound:
        if self._collector:
            return self._send(self._collector, version, timeout_s)
        header = unpack(self._broadcast(bytearray()), RoundHeader)
        if not header.groups:
            return DealtRound(header, None)
        content = bytearray(header.share_bytes[self._group.rank()])
        dist.recv(_as_tensor(content), src=0, group=self._group)
        return DealtRound(header, unpack(content, RoundShare))

    def _send(self, collector: RoundCollector, version: int, timeout_s: float) -> DealtRound:
        this_round = collector.next_round(version, timeout_s)
        header = RoundHeader(replace(this_round, groups=[]), len(this_round.groups))
        own, contents = None, []
        if groups := this_round.groups:
            header.tokens, header.pairs = map(
                sum, zip(*map(collector.size_of, groups), strict=True)
            )
            by_copy = deal_round(groups, self._config, self._needs, self._model)
            shares = {
                (copy, layers): cut_to_layers(by_copy[copy], layers, self._needs, self._model)
                for copy, layers in set(self._places)
            }
            packed = {place: bytearray(pack(shares[place])) for place in set(self._places[1:])}
            own, contents = shares[self._places[0]], [packed[x] for x in self._places[1:]]
            header.share_bytes = [0, *map(len, contents)]
        if self._group.size() > 1:
            self._broadcast(bytearray(pack(header)))
        sends = [
            self._group.send([_as_tensor(content)], rank, 0)
            for rank, content in enumerate(contents, start=1)
        ]
        for send in sends:
            send.wait()
        return DealtRound(header, own)

    def _broadcast(self, content: bytearray) -> bytearray:
        size = torch.tensor(len(content))
        dist.broadcast(size, src=0, group=self._group)
        content = content or bytearray(int(size))
        dist.broadcast(_as_tensor(content), src=0, group=self._group)
        return content


def _as_tensor(content: bytearray) -> torch.Tensor:
    return torch.frombuffer(content, dtype=torch.uint8)
