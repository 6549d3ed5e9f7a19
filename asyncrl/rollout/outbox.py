"""A rollouter's messages go to the queue through an outbox, which keeps them in order."""

from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

MOST_TOKENS = 2**16  # a message gathers at most this many tokens, far below the queue's limit


class Outbox:
    """An outbox gathers chunks into one message, until the next `flush` or other message."""

    def __init__(self, queue: Connection) -> None:
        self._queue = queue
        self._chunks: list[m.Chunk] = []
        self._tokens = 0

    def add_chunk(self, chunk: m.Chunk) -> None:
        self._chunks.append(chunk)
        self._tokens += chunk.length
        if self._tokens >= MOST_TOKENS:
            self.flush()

    def send(self, message: m.Message) -> None:
        self.flush()
        self._queue.send(message)

    def flush(self) -> None:
        if self._chunks:
            self._queue.send(m.Chunks(self._chunks))
            self._chunks, self._tokens = [], 0
