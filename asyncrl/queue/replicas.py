"""The rollouters that the queue knows: who is who on the wire, and what each was told to serve."""

from dataclasses import dataclass

from asyncrl.wire.messages import ReplicaHello


@dataclass
class Peer:
    name: str
    attempt: int
    identity: bytes
    told_to_serve: int | None = None


class Replicas:
    """A replica that was evicted is forgotten for good, so nothing that it sends late counts."""

    def __init__(self) -> None:
        self.by_name: dict[str, Peer] = {}
        self.by_identity: dict[bytes, Peer] = {}
        self.evicted: dict[str, int] = {}  # the last attempt that was
        self.greeted: set[bytes] = set()  # every connection that began with a hello

    def join(self, identity: bytes, hello: ReplicaHello) -> None:
        self.greeted.add(identity)
        if hello.attempt > self.evicted.get(hello.name, -1):
            peer = Peer(hello.name, hello.attempt, identity)
            self.by_name[peer.name] = self.by_identity[identity] = peer

    def evict(self, name: str, attempt: int) -> bool:
        """Give up on this attempt and all earlier ones. True if one of them was connected."""
        self.evicted[name] = max(attempt, self.evicted.get(name, -1))
        peer = self.by_name.get(name)
        if peer is None or peer.attempt > attempt:
            return False
        del self.by_name[name], self.by_identity[peer.identity]
        return True
