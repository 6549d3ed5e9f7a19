"""A TCP proxy on loopback that passes answers on at a limited rate."""

import contextlib
import socket
import threading
import time


def slow_link(address: str, bytes_per_s: float) -> str:
    """Takes a ZeroMQ address, and gives one that leads there. It lasts as long as the process."""
    door = socket.create_server(("127.0.0.1", 0))

    def pump(source: socket.socket, target: socket.socket, rate: float) -> None:
        with contextlib.suppress(OSError):
            due = time.monotonic()
            while data := source.recv(2**18):
                due = max(due, time.monotonic() - 0.02) + len(data) / rate
                time.sleep(max(0.0, due - time.monotonic()))
                target.sendall(data)

    def accept() -> None:
        while True:
            near, _ = door.accept()
            far = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
            for arguments in ((near, far, float("inf")), (far, near, bytes_per_s)):
                arguments[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=arguments, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"tcp://127.0.0.1:{door.getsockname()[1]}"
