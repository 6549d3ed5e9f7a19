"""This module runs one Ray node, in a process group of its own that ends with its owner.

It avoids `ray start`, which cannot join a cluster without finding its own address from the way to
a public DNS server, and whose head asks three clouds' metadata services. It uses Ray's private
`Node` instead, which is why the `ray` extra is pinned.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from asyncrl.errors import RunError
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.ray.quiet import import_ray
from asyncrl.launch.signals import STOP_SIGNALS

OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes; no data passes through it
START_S = 300
HEAD_SETTINGS = {"enable_worker_prestart": False, "enable_metrics_collection": False}


class NodeSpec(Struct, frozen=True):
    """This record tells a Ray node's process what to offer, and which cluster to join."""

    ip: str
    cpus: int
    gpus: int
    token: str  # the path of the file that holds the cluster's token
    head: str | None = None  # the address to join. None: be the head


class RayNode:
    def __init__(self, spec: NodeSpec, log: Path | None) -> None:
        """Start the node. Without a `log`, Ray writes to our own output."""
        self._janitor = Janitor()
        # The folder holds Unix sockets: its path must be short, and a node's containers see it.
        self.folder = Path(tempfile.mkdtemp(prefix="asyncrl-ray-", dir="/dev/shm"))
        self._janitor.watch(str(self.folder))
        with log.open("ab") if log else contextlib.nullcontext() as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self.folder],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._janitor.watch(self._process.pid)
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(msgspec.json.encode(spec))
        self._log = log

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_for_address(self) -> str:
        """Wait until this node is part of its cluster, and return the head's address."""
        deadline = time.monotonic() + START_S
        while not (self.folder / "address").exists():
            if not self.is_alive or time.monotonic() > deadline:
                raise RunError(f"Ray did not start. Its reason is in {self._log or 'this log'}")
            time.sleep(0.05)
        return (self.folder / "address").read_text()

    def close(self) -> None:
        self._janitor.close()
        self._process.wait()


def _serve(spec: NodeSpec, folder: Path) -> None:
    # Ray's processes inherit this. A scheduler signals them all, and we must checkpoint first.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    import_ray(Path(spec.token))
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # The dashboard's process is the one that asks the metadata services, even when it is off.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    settings = RayParams(
        gcs_address=spec.head,
        node_ip_address=spec.ip,
        num_cpus=spec.cpus,
        num_gpus=spec.gpus,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=str(folder),
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,  # the only port that is fixed by default
        _system_config=None if spec.head else HEAD_SETTINGS,
    )
    node = Node(settings, head=spec.head is None, shutdown_at_exit=False)
    (folder / "draft").write_text(node.gcs_address)
    (folder / "draft").rename(folder / "address")
    vital = {"raylet", "gcs_server"}
    while not (dead := vital & {name for name, _ in node.dead_processes()}):
        time.sleep(0.5)
    print(f"Ray's {' and '.join(dead)} ended.", flush=True)
    os._exit(1)


if __name__ == "__main__":
    _serve(msgspec.json.decode(sys.stdin.buffer.read(), type=NodeSpec), Path(sys.argv[1]))
