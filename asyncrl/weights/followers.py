"""A replica that spans nodes needs each version staged on all of them before its engine loads it.

The rollouter on the first node leads. It leaves its address in a file for the others.
"""

import time
from collections.abc import Callable
from pathlib import Path

from asyncrl.wire.messages import Gone, Message, ReplicaHello, Serve, Serving
from asyncrl.wire.sockets import Connection, Listener


class Followers:
    """The leader gives orders to its replica's other nodes through this class.

    Its waits are bounded by the driver, which watches every follower.
    """

    def __init__(self, count: int, address_file: Path, key: bytes, ip: str) -> None:
        self._count = count
        self._peers: set[bytes] = set()
        self._listener = Listener(key, ip)
        draft = address_file.with_suffix(".draft")
        draft.write_text(self._listener.address)
        draft.rename(address_file)

    def order(self, order: Serve) -> None:
        """Tell every follower to stage a version, after waiting for all of them to connect."""
        while len(self._peers) < self._count:
            self._peers.update(peer for peer, _ in self._listener.receive(1))
        for peer in self._peers:
            self._listener.send(peer, order)

    def have_staged(self) -> bool:
        """Wait for all answers to the last order, and return whether all have that version."""
        answers: dict[bytes, Message] = {}
        while len(answers) < self._count:
            answers.update(self._listener.receive(1))
        return all(isinstance(answer, Serving) for answer in answers.values())


def follow(
    address_file: Path, key: bytes, fetch: Callable[[Serve], object], check: Callable[[], None]
) -> None:
    """Stage each version that the leader orders, for as long as this follower lives.

    `fetch` gives None if the version is gone. `check` is called while waiting, and may raise.
    """
    while not address_file.exists():
        check()
        time.sleep(0.1)
    leader = Connection(address_file.read_text(), key)
    leader.send(ReplicaHello("follower", 0))
    while True:
        check()
        for order in leader.receive(0.2):
            if isinstance(order, Serve):
                leader.send(Serving(order.version) if fetch(order) else Gone(order.version))
