"""Stands in for many replicas, and sends the queue full chunks as fast as one core can."""

import random
from collections import deque

from msgspec.structs import replace

from asyncrl.config.live import LiveSettings
from asyncrl.role import Role
from asyncrl.trajectory import Floats, Ints
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection
from asyncrl.wire.status import role_name
from tests.support.emulated import read_emulation

CONNECTIONS = 64
CHUNK_TOKENS = 64
BURST = 32  # chunks on one connection, before the next has its turn
MOST_UNANSWERED = 8  # trajectories that ended; or the tokens would pile up in the sockets
VOCABULARY = 150_000


class Replica:
    def __init__(self, role: Role, index: int) -> None:
        self.queue = Connection(role.spec.queue, role.key)
        self.queue.send(m.Retune(replace(LiveSettings.of(role.config), replicas=CONNECTIONS)))
        self.queue.send(m.ReplicaHello(role_name("rollout", index), role.spec.attempt))
        self.running: deque[tuple[int, int, int]] = deque()  # lease, tokens sent, and length
        self.version = -1

    def read(self) -> None:
        for message in self.queue.receive(0):
            if isinstance(message, m.Serve):
                self.version = message.version
                self.queue.send(m.Serving(message.version))
            elif isinstance(message, m.Sample):
                self.running.extend((x.lease, 0, x.sampling.max_new_tokens) for x in message.tasks)

    def send(self, contents: list[tuple[bytes, bytes]]) -> None:
        """One message, with chunks of the trajectories that have waited longest."""
        chunks, scores = [], []
        for content in contents:
            lease, offset, length = self.running.popleft()
            finish = "length" if offset + CHUNK_TOKENS == length else None
            chunks.append(m.Chunk(lease, offset, self.version, *content, finish))
            if finish:
                scores.append(m.Scored(lease, length, 0.0, None))
            else:
                self.running.append((lease, offset + CHUNK_TOKENS, length))
        for message in [m.Chunks(chunks), *scores]:
            self.queue.send(message)


def random_chunk(chance: random.Random) -> tuple[bytes, bytes]:
    """Random, since the queue compresses what it records."""
    tokens = Ints(int(VOCABULARY ** chance.random()) for _ in range(CHUNK_TOKENS))
    return tokens.tobytes(), Floats(-chance.expovariate(1) for _ in range(CHUNK_TOKENS)).tobytes()


def main(role: Role) -> None:
    chance, together = random.Random(0), read_emulation().chunks_together
    chunks = [random_chunk(chance) for _ in range(20_000)]
    replicas = [Replica(role, index) for index in range(CONNECTIONS)]
    role.heartbeat.announce_ready()
    while True:
        for replica in replicas:
            replica.read()
            if len(replica.running) >= role.config.rollout.max_running - MOST_UNANSWERED:
                for _ in range(BURST // together):
                    replica.send(chance.choices(chunks, k=together))
        role.heartbeat.advance()
