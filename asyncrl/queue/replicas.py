"""The rollouters that the queue knows: who is who on the wire, and what each was told to serve."""

from dataclasses import dataclass, field

from asyncrl.weights.relays import relay_chains
from asyncrl.wire.messages import ReplicaHello


@dataclass
class Peer:
    """One connected replica."""

    name: str
    attempt: int
    identity: bytes
    host: str
    relay: str
    told_to_serve: int = -1
    relays: list[str] = field(default_factory=list)  # the relays that it was told to fetch from
    told_at: float = 0.0
    serves: int = -1


class Replicas:
    """A replica that was evicted is forgotten for good, so nothing that it sends late counts."""

    def __init__(self) -> None:
        self.by_name: dict[str, Peer] = {}
        self.by_identity: dict[bytes, Peer] = {}
        self.evicted: dict[str, int] = {}  # by replica: the last attempt that was evicted
        self.greeted: set[bytes] = set()  # every connection that began with a hello
        self._new_versions: dict[str, int] = {}
        self._ordered_for: object = None
        self._newest = -1
        self._patient_until = 0.0

    def join(self, identity: bytes, hello: ReplicaHello) -> None:
        self.greeted.add(identity)
        if hello.attempt > self.evicted.get(hello.name, -1):
            peer = Peer(hello.name, hello.attempt, identity, hello.host, hello.relay)
            self.by_name[peer.name] = self.by_identity[identity] = peer

    def evict(self, name: str, attempt: int) -> bool:
        """Give up on this attempt and all earlier ones. Say whether one was connected."""
        self.evicted[name] = max(attempt, self.evicted.get(name, -1))
        peer = self.by_name.get(name)
        if peer is None or peer.attempt > attempt:
            return False
        del self.by_name[name], self.by_identity[peer.identity]
        self._new_versions.pop(name, None)
        return True

    def new_orders(self, newest: int, pinned: dict[str, int], now: float) -> list[Peer]:
        """Return the replicas that must be told of another version, or of other relays.

        A replica that is pinned to an old version fetches it from the learner, and relays nothing.
        """
        state = (newest, pinned, list(self.by_identity))
        if state == self._ordered_for:
            return []
        self._ordered_for = state
        peers = [
            x for x in self.by_name.values() if x.relay and pinned.get(x.name, newest) == newest
        ]
        peers.sort(key=lambda peer: -peer.serves)  # no replica should wait for one that is behind
        found = relay_chains([(peer.host, peer.relay) for peer in peers])
        relays = {peer.name: chain for peer, chain in zip(peers, found, strict=True)}
        changed = []
        for peer in self.by_name.values():
            version, chain = pinned.get(peer.name, newest), relays.get(peer.name, [])
            if version != peer.told_to_serve:
                peer.told_at = now
            elif chain == peer.relays:
                continue
            peer.told_to_serve, peer.relays = version, chain
            changed.append(peer)
        return changed

    def serves(self, peer: Peer, version: int, now: float) -> None:
        if version > self._newest and not self._new_versions:
            self._patient_until = 2 * now - peer.told_at
        self._newest = max(self._newest, version)
        self._new_versions[peer.name] = peer.serves = version

    def take_new_versions(self, now: float) -> dict[str, int]:
        """Return the versions that replicas have begun to serve, once it is time to use them.

        The first replica with a new version would get all the groups that it admits, and leave the
        others idle. So it waits for them, for at most as long again as it took itself.
        """
        if self._new_versions and now < self._patient_until:
            for peer in self.by_name.values():
                if peer.serves < self._newest <= peer.told_to_serve:
                    return {}
        versions, self._new_versions = self._new_versions, {}
        return versions
