"""The two ends of a connection. Neither ever blocks on a send, and every receive has a timeout.

Outgoing queues have no limit of their own: leases, seats and one-bucket requests bound them.
"""

import time
from collections import Counter
from typing import Any

import zmq

from asyncrl.wire.codec import Refused, decode, encode
from asyncrl.wire.messages import Message

MAX_MESSAGE_BYTES = 16 * 2**20  # a listener refuses and counts a larger message
MAX_FRAME_BYTES = 4 * MAX_MESSAGE_BYTES  # above this ZeroMQ hangs up without reading it
MAX_BATCH = 1000  # one receive takes at most this many messages, so a flood cannot starve the loop
# A read ends after this long, so the learner can start on a step's first groups.
LONGEST_READ_S = 0.1
LINGER_MS = 2000
NO_WAIT = int(zmq.NOBLOCK)
LOOPBACK = "127.0.0.1"


def _open(kind: int) -> zmq.Socket:
    socket = zmq.Context().socket(kind)
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.LINGER, LINGER_MS)
    return socket


def _close(socket: zmq.Socket, flush: bool) -> None:
    socket.close(linger=LINGER_MS if flush else 0)
    socket.context.term()


class Listener:
    """Binds to a free port, and talks to any peer that holds the key."""

    def __init__(self, key: bytes, ip: str = LOOPBACK) -> None:
        self._key = key
        self._socket = _open(zmq.ROUTER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self._socket.bind(f"tcp://{ip}:*")
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.refused: Counter[str] = Counter()

    def receive(self, timeout_s: float) -> list[tuple[bytes, Message]]:
        """Return the messages that have arrived, each with its sender. Wait only for the first."""
        received = []
        for _ in range(MAX_BATCH if self._socket.poll(int(timeout_s * 1000)) else 0):
            try:
                # Frame by frame: polling and recv_multipart would double the cost of a chunk.
                peer = self._socket.recv(NO_WAIT)
                received.append((peer, self._read_message()))
            except zmq.Again:
                break
            except Refused as refusal:
                self.refused[str(refusal)] += 1
        return received

    def send(self, peer: bytes, message: Message, attachment: Any = None) -> None:
        frames = [peer, encode(message, self._key)]
        if attachment is not None:
            frames.append(attachment)
        self._socket.send_multipart(frames, copy=False)

    def close(self, flush: bool = True) -> None:
        _close(self._socket, flush)

    def _read_message(self) -> Message:
        """A message's frames arrive together, so this never waits."""
        frame = self._socket.recv(NO_WAIT, copy=False)
        if frame.more:
            self._socket.recv_multipart(NO_WAIT)
            raise Refused("malformed")
        if len(frame) > MAX_MESSAGE_BYTES:
            raise Refused("oversized")
        return decode(frame.bytes, self._key)


class Connection:
    """Talks to one listener."""

    def __init__(self, address: str, key: bytes) -> None:
        self._key = key
        self._socket = _open(zmq.DEALER)
        self._socket.connect(address)

    def send(self, message: Message) -> None:
        self._socket.send(encode(message, self._key))

    def receive(self, timeout_s: float) -> list[Message]:
        """Return as many waiting messages as a moment allows. Wait only for the first."""
        messages: list[Message] = []
        deadline = time.monotonic() + timeout_s + LONGEST_READ_S
        while received := self.receive_one(0 if messages else timeout_s):
            messages.append(received[0])
            if time.monotonic() > deadline:
                break
        return messages

    def receive_one(self, timeout_s: float) -> tuple[Message, memoryview] | None:
        """Return the next message and its attachment, which is not copied."""
        if not self._socket.poll(int(timeout_s * 1000)):
            return None
        frames = self._socket.recv_multipart(copy=False)
        try:
            message = decode(frames[0].bytes, self._key)
        except Refused:
            return None  # our listener is gone, and a stranger has its port
        return message, frames[1].buffer if len(frames) > 1 else memoryview(b"")

    def close(self, flush: bool = True) -> None:
        _close(self._socket, flush)
