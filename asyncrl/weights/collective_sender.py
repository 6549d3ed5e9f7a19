"""Under the collective transport, the learner broadcasts straight into SGLang's update group.

Each replica has a group of its own with each stage. So no replica waits for another, and one that
is restarted forms its groups again without the others noticing.
"""

import secrets
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.weights.buckets import open_bucket
from asyncrl.wire import messages as m


@dataclass
class _Group:
    attempt: int
    name: str
    thread: ThreadPoolExecutor
    last_heard: float = 0.0
    members: Any = None  # torch's process group, once all have joined
    buckets: list[np.ndarray] = field(default_factory=list)  # the promised version's buckets


class Broadcaster:
    """A broadcaster sends one learner stage's buckets to each replica, as the replica asks."""

    def __init__(self, meeting: Path, device: str, replica_ranks: int, timeout_s: float) -> None:
        import torch

        self.bytes_sent = 0
        self._meeting = meeting  # a folder that all nodes see
        self._size, self._timeout = 1 + replica_ranks, timedelta(seconds=timeout_s)
        self._gpu = torch.cuda.current_device() if device == "cuda" else None
        self._groups: dict[str, _Group] = {}  # by replica

    def answer(self, request: m.Message, versions: dict[int, list[np.ndarray]]) -> m.Message | None:
        """Describe a version, or start its next bucket's broadcast. Return the reply, if any."""
        now = time.monotonic()
        for group in self._groups.values():
            if now - group.last_heard > self._timeout.total_seconds():
                group.buckets = []  # the group's replica is gone
        if isinstance(request, m.AskManifest):
            known = self._groups.get(request.replica)
            if request.version not in versions or (known and request.attempt < known.attempt):
                return m.Gone(request.version)
            group = self._group_for(request)
            group.last_heard = now
            group.buckets = list(versions[request.version])
            shapes = [open_bucket(bucket)[0] for bucket in group.buckets]
            return m.Manifest(group.name, str(self._meeting / group.name), shapes)
        if isinstance(request, m.SendNext) and request.replica in self._groups:
            group = self._groups[request.replica]
            if group.name == request.group and group.buckets:
                group.last_heard = now
                group.thread.submit(self._logged, self._broadcast, group, group.buckets.pop(0))
        return None

    def _group_for(self, request: m.AskManifest) -> _Group:
        group = self._groups.get(request.replica)
        if group is None or group.attempt != request.attempt:
            thread = ThreadPoolExecutor(1, thread_name_prefix=f"broadcast-{request.replica}")
            group = _Group(request.attempt, secrets.token_hex(8), thread)
            thread.submit(self._logged, self._form, group)
            self._groups[request.replica] = group
        return group

    def _logged(self, work: Any, *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception:  # the replica's own deadline ends it, and the learner trains on
            traceback.print_exc()

    def _form(self, group: _Group) -> None:
        import torch
        import torch.distributed as dist

        # A TCP store would let anyone write to it, and would ask the DNS server for names.
        store: dist.Store = dist.FileStore(str(self._meeting / group.name), self._size)
        store.set_timeout(self._timeout)
        # The prefixes that SGLang and then torch put on the other members' keys.
        for prefix in (group.name, f"{group.name}/", "cpu/" if self._gpu is None else "cuda/"):
            store = dist.PrefixStore(prefix, store)
        if self._gpu is None:
            group.members = dist.ProcessGroupGloo(store, 0, self._size, self._timeout)
        else:
            torch.cuda.set_device(self._gpu)
            torch.cuda.set_stream(torch.cuda.Stream())  # or broadcasts would queue behind training
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            group.members = dist.ProcessGroupNCCL(store, 0, self._size, options)

    def _broadcast(self, group: _Group, bucket: np.ndarray) -> None:
        import torch

        content = torch.from_numpy(open_bucket(bucket)[1])
        if self._gpu is not None:
            content = content.cuda()
        group.members.broadcast([content]).wait(self._timeout)
        self.bytes_sent += len(content)
