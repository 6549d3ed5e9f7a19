"""This module opens the store in which the learner's ranks meet."""

import hashlib
import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from asyncrl.records.files import write_atomically
from asyncrl.role import Role
from asyncrl.wire.sockets import LOOPBACK

POLL_S = 0.1


def open_store(role: Role, timeout: timedelta) -> dist.Store:
    """Use a file on one machine. Across nodes, rank 0 serves the store and files its address.

    Hundreds of ranks would read such a file tens of thousands of times for each process group,
    under locks that some cluster file systems keep to one node.
    """
    spec, file = role.spec, Path(role.spec.rendezvous)
    if spec.ip == LOOPBACK:
        return dist.FileStore(str(file), role.config.learner.ranks)
    if spec.index == 0:
        # The listener that torch makes would bind every interface.
        listener = socket.create_server((spec.ip, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            spec.ip,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        write_atomically(file, f"{spec.ip} {port}".encode())
    else:
        # The folder is listed, because NFS would remember for a minute that a name was not there.
        while file.name not in os.listdir(file.parent):  # faults.start_s bounds this wait
            time.sleep(POLL_S)
        host, number = file.read_text().split()
        store = dist.TCPStore(host, int(number), timeout=timeout)
    # The prefix keeps any other program that reaches this port from meeting our keys by accident.
    return dist.PrefixStore(hashlib.sha256(role.key).hexdigest()[:16], store)
