"""A replica stages nothing under the collective transport: its engine takes each bucket itself."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from asyncrl.models.architecture import Architecture, float32_names
from asyncrl.weights.names import check_names
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

TIMEOUT_S = 60.0


@dataclass(frozen=True)
class PendingBroadcast:
    """This record describes a version that the learner's stages stand ready to broadcast."""

    dtype: str
    backend: str
    ranks: int  # the number of the engine's ranks
    timeout_s: float  # the time limit for each bucket
    stages: Sequence[tuple[m.Manifest, Callable[[], None]]]  # each with what starts its next bucket
    in_float32: frozenset[str] = frozenset()  # These tensors do not come in `dtype`.

    def dtype_of(self, name: str) -> str:
        return "float32" if name in self.in_float32 else self.dtype


@dataclass(frozen=True)
class StagedVersion:
    """A staged version is ready for an engine to load, by either transport."""

    version: int
    weights: Path | PendingBroadcast
    fetch_s: float


class CollectiveReceiver:
    """This receiver asks the learner to describe each version that its replica is to serve.

    `blank` has the engine's part of every broadcast, without the stages.
    """

    relay = ""
    is_fetching = False

    def __init__(
        self, hello: m.ReplicaHello, key: bytes, model: Architecture, blank: PendingBroadcast
    ) -> None:
        self._hello, self._key = hello, key
        self._blank = dataclasses.replace(blank, in_float32=float32_names(model))
        self._model = model
        self._connections: dict[str, Connection] = {}
        self._order: m.Serve | None = None
        self._version = -1

    def want(self, order: m.Serve) -> None:
        """Replace any earlier order with this one, unless its version is loaded already."""
        self._order = order if order.version != self._version else None

    def poll(self) -> StagedVersion | None:
        """Return the wanted version, ready to be broadcast, or None if there is none.

        The learner holds on to that version until the engine has had all of it.
        """
        order, self._order, began = self._order, None, time.monotonic()
        if order is None:
            return None
        stages, tensors = [], list[tuple[str, list[int]]]()
        for address in order.sources:
            if address not in self._connections:
                self._connections[address] = Connection(address, self._key)
            connection = self._connections[address]
            connection.send(m.AskManifest(self._hello.name, self._hello.attempt, order.version))
            reply = connection.receive_one(TIMEOUT_S)
            if reply is None:
                raise TimeoutError(f"the learner did not describe version {order.version}")
            if not isinstance(manifest := reply[0], m.Manifest):
                return None  # the learner has moved on, and a newer order follows
            tensors += [entry for bucket in manifest.buckets for entry in bucket.items()]
            send_next = m.SendNext(self._hello.name, manifest.group)
            stages.append((manifest, functools.partial(connection.send, send_next)))
        check_names(order.version, tensors, self._model)
        self._version = order.version
        broadcast = dataclasses.replace(self._blank, stages=stages)
        return StagedVersion(order.version, broadcast, time.monotonic() - began)
