"""A replica asks for each bucket: its relays, nearest first, and the learner if none answers."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

RELAY_TIMEOUT_S = 5.0  # for one piece
TIMEOUT_S = 60.0  # for a piece from the learner, and for a bucket that anyone has yet to get
RETRY_S = 0.003


@dataclass(frozen=True)
class FetchedBucket:
    """This record holds a bucket or its delta as it arrived, with the header that describes it."""

    header: m.Bucket
    content: np.ndarray


class Upstream:
    """This class holds one replica's connections to the relays and learner stages that it asks."""

    def __init__(self, key: bytes, latest_order: Callable[[], m.Serve]) -> None:
        self._key, self._latest_order = key, latest_order
        self._connections: dict[str, Connection] = {}
        self._silent: set[str] = set()

    def begin(self, order: m.Serve) -> None:
        """Start on a new version. A relay that was silent gets another chance with each version."""
        self._silent.clear()
        for address in self._connections.keys() - {*order.relays, *order.sources}:
            self._hang_up(address)

    def fetch(
        self, order: m.Serve, request: m.FetchBucket, use_relays: bool = True
    ) -> FetchedBucket | None:
        """Fetch one bucket.

        Return None if its version is gone, in which case a new order follows.
        """
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            latest = self._latest_order()  # the queue leaves out a relay that it has lost
            relays = (latest if latest.version == order.version else order).relays
            relay = next((x for x in relays if use_relays and x not in self._silent), None)
            address = relay or order.sources[request.stage]
            answer = self._ask(address, request, RELAY_TIMEOUT_S if relay else TIMEOUT_S)
            if isinstance(answer, FetchedBucket):
                return answer
            if isinstance(answer, m.Gone) or latest.version != order.version:
                return None
            if answer and time.monotonic() < deadline:
                time.sleep(RETRY_S)
            elif relay:
                self._silent.add(relay)
                deadline = time.monotonic() + TIMEOUT_S
            else:
                raise TimeoutError(
                    f"learner stage {request.stage} did not send version {order.version}"
                )

    def close(self) -> None:
        for address in list(self._connections):
            self._hang_up(address)

    def _ask(
        self, address: str, request: m.FetchBucket, timeout_s: float
    ) -> FetchedBucket | m.Message | None:
        if address not in self._connections:
            self._connections[address] = Connection(address, self._key)
        connection, reply, offset = self._connections[address], None, 0
        while reply is None or offset < reply.header.size:
            connection.send(replace(request, offset=offset))
            received = connection.receive_one(timeout_s)
            if received is None:
                self._hang_up(address)  # or its late answer would be taken for the next one
                return None
            header, piece = received
            if not isinstance(header, m.Bucket):
                return header
            reply = reply or FetchedBucket(header, np.empty(header.size, np.uint8))
            if header != reply.header:
                return m.NotYet()  # its delta was dropped halfway, so start again
            reply.content[offset : offset + len(piece)] = piece
            offset += len(piece)
        return reply

    def _hang_up(self, address: str) -> None:
        self._connections.pop(address).close(flush=False)
