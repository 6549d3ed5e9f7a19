"""A replica asks for each bucket: its relays, nearest first, and the learner if none answers."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

RELAY_TIMEOUT_S = 5.0  # how long a relay may take to send one piece
TIMEOUT_S = 60.0  # the limit for a piece from the learner, or for a bucket that nobody has yet
RETRY_S = 0.01


@dataclass(frozen=True)
class FetchedBucket:
    """This record holds a bucket or its delta as it arrived, with the header that describes it."""

    header: m.Bucket
    content: np.ndarray


class Upstream:
    """This class asks the relays and the learner's ranks for buckets, from any thread."""

    def __init__(self, key: bytes, latest_order: Callable[[], m.Serve]) -> None:
        self._key, self._latest_order = key, latest_order
        self._silent: set[str] = set()
        self._idle: dict[int, tuple[str, Connection]] = {}  # by thread, each with its address

    @contextlib.contextmanager
    def one_version(self) -> Iterator[None]:
        """Connections last for one version, and a silent relay gets another chance with each."""
        self._silent.clear()
        try:
            yield
        finally:
            while self._idle:
                _, (_, connection) = self._idle.popitem()
                connection.close(flush=False)

    def fetch(
        self, order: m.Serve, request: m.FetchBucket, use_relays: bool = True
    ) -> FetchedBucket | None:
        """Fetch one bucket.

        Return None if its version is gone, in which case a new order follows.
        """
        while True:
            relay = self._nearest_relay(order) if use_relays else None
            address = relay or order.sources[request.source]
            connection = self._connect(address)
            answer = self._ask_until_ready(connection, order, request, relay)
            if isinstance(answer, FetchedBucket):
                self._idle[threading.get_ident()] = address, connection
                return answer
            connection.close(flush=False)  # a late answer must not pass for that of another request
            if isinstance(answer, m.Gone) or self._latest_order().version != order.version:
                return None
            if relay is None:
                raise TimeoutError(
                    f"The learner at {address} did not send version {order.version}."
                )
            if relay == self._nearest_relay(order):
                self._silent.add(relay)

    def _connect(self, address: str) -> Connection:
        """A thread keeps only its last connection, since the learner may have hundreds of ranks."""
        last_address, last = self._idle.pop(threading.get_ident(), (None, None))
        if last and last_address == address:
            return last
        if last:
            last.close(flush=False)
        return Connection(address, self._key)

    def _nearest_relay(self, order: m.Serve) -> str | None:
        latest = self._latest_order()  # the queue leaves out a relay that it has lost
        relays = (latest if latest.version == order.version else order).relays
        return next((relay for relay in relays if relay not in self._silent), None)

    def _ask_until_ready(
        self, connection: Connection, order: m.Serve, request: m.FetchBucket, relay: str | None
    ) -> FetchedBucket | m.Message | None:
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            answer = _ask(connection, request, RELAY_TIMEOUT_S if relay else TIMEOUT_S)
            is_wanted = self._latest_order().version == order.version
            is_nearest = relay is None or relay == self._nearest_relay(order)
            is_in_time = time.monotonic() < deadline
            if not (isinstance(answer, m.NotYet) and is_wanted and is_nearest and is_in_time):
                return answer
            time.sleep(RETRY_S)


def _ask(
    connection: Connection, request: m.FetchBucket, timeout_s: float
) -> FetchedBucket | m.Message | None:
    reply, offset = None, 0
    while reply is None or offset < reply.header.size:
        connection.send(replace(request, offset=offset))
        received = connection.receive_one(timeout_s)
        if received is None:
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
