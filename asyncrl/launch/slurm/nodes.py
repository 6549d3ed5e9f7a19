"""This module brings Ray up across an allocation.

The nodes find one another through `meeting`, a folder that the job's script makes and removes.
"""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

from asyncrl.config import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch import network
from asyncrl.launch.ray.connect import JOB_ADDRESS, JOB_TOKEN, node_spec
from asyncrl.launch.ray.node import RayNode
from asyncrl.launch.ray.quiet import write_token
from asyncrl.launch.signals import STOP_SIGNALS
from asyncrl.records.files import write_atomically
from asyncrl.wire.sockets import LOOPBACK

POLL_S = 0.2
REJOIN_S = 2


def keep_ray_up(config: Config, meeting: Path) -> None:
    """Run Ray on this node until the meeting folder is gone. Every node has this task."""
    for number in STOP_SIGNALS:  # the driver needs Ray while it checkpoints
        signal.signal(number, lambda *_: None)
    try:
        _serve(config, meeting)
    except (ConfigError, RunError, OSError) as error:
        with contextlib.suppress(FileNotFoundError):
            _leave_note(meeting, "failed", str(error))


def wait_for_ray(config: Config, meeting: Path) -> None:
    """Wait in the driver until every node has joined, and point the `ray` launcher at them."""
    expected, deadline = node_count(), time.monotonic() + config.faults.start_s
    while len(joined := list(meeting.glob("joined-*"))) < expected:
        for note in meeting.glob("failed-*"):
            raise RunError(f"{note.name.removeprefix('failed-')}: {note.read_text()}")
        if time.monotonic() > deadline:
            names = ", ".join(note.name.removeprefix("joined-") for note in joined) or "none"
            raise RunError(
                f"Of {expected} nodes, these joined Ray within "
                f"faults.start_s={config.faults.start_s:g}: {names}."
            )
        time.sleep(POLL_S)
    os.environ[JOB_ADDRESS] = (meeting / "address").read_text()
    os.environ[JOB_TOKEN] = str(meeting / "token")


def _serve(config: Config, meeting: Path) -> None:
    ip = network.reachable_address(config.cluster.interface) if node_count() > 1 else LOOPBACK
    head, token = None, meeting / "token"
    if os.environ["SLURM_PROCID"] == "0":
        write_token(token)
    else:
        # The folder is listed, because NFS would remember for a minute that a name was absent.
        while "address" not in os.listdir(meeting):
            time.sleep(POLL_S)
        head = (meeting / "address").read_text()

    spec, has_joined = node_spec(config, ip, token, head), False
    while meeting.exists():
        with contextlib.closing(RayNode(spec, log=None)) as node:
            if not has_joined:
                address = node.wait_for_address()
                if head is None:
                    write_atomically(meeting / "address", address.encode())
                _leave_note(meeting, "joined", "")
                has_joined = True
            while node.is_alive and meeting.exists():
                time.sleep(POLL_S)
        if head is None:
            return
        if meeting.exists():  # Ray gives up on a node that was cut off for long
            print(f"Ray ended on {socket.gethostname()}, which tries to join again.", flush=True)
            time.sleep(REJOIN_S)


def _leave_note(meeting: Path, event: str, text: str) -> None:
    write_atomically(meeting / f"{event}-{socket.gethostname()}", text.encode())


def node_count() -> int:
    return int(os.environ["SLURM_JOB_NUM_NODES"])
