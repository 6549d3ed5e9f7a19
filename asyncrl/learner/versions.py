"""Each rank of the learner copies its share of a version to the host, for replicas to fetch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from asyncrl.config import Config
from asyncrl.config.schedule import is_evaluated
from asyncrl.learner.lora import adapter_factors
from asyncrl.learner.mapping import export_weights, share_of
from asyncrl.learner.model import Policy
from asyncrl.models.architecture import float32_names, weight_bytes
from asyncrl.weights.adapters import adapter_bucket
from asyncrl.weights.buckets import Allocate, as_buckets, bucket_size, new_buffer
from asyncrl.weights.buffers import Buffers
from asyncrl.weights.collective_sender import Broadcaster
from asyncrl.weights.sender import WeightSender
from asyncrl.weights.transport import frozen_dtype, is_shared_as_files, sends_adapters


class VersionPublisher:
    """Every rank has a publisher, which has a sender if it has tensors for any replica."""

    def __init__(
        self, config: Config, policy: Policy, key: bytes, ip: str, staging: Path, meeting: Path
    ) -> None:
        self._config, self._policy = config, policy
        # A replica forms a collective group with each sender, so there the senders are few.
        is_collective = config.weights.transport == "collective"
        self._share = share_of(policy, among_all=not is_collective)
        self._frozen: list[np.ndarray] | None = None
        self.sender: WeightSender | None = None
        if not self._share.own or not config.replicas:
            return
        broadcaster, folder = None, staging if is_shared_as_files(config) else None
        if is_collective:
            ranks, timeout_s = config.rollout.tensor_parallel, config.faults.stall_s
            broadcaster = Broadcaster(meeting, config.run.device, ranks, timeout_s)
        buffers = Buffers(pinned=config.run.device == "cuda", folder=folder)
        self.sender = WeightSender(key, ip, broadcaster, buffers)

    def offer(self, version: int) -> None:
        """Serve the policy's weights as this version. Every rank calls this."""
        if self.sender:
            buckets = self._buckets(self.sender.buffers.for_next_version())
            self.sender.offer(version, buckets, keep=is_evaluated(self._config, version))
        else:
            list(self._buckets(new_buffer))  # this rank gets no buckets, but helps to gather them

    def _buckets(self, allocate: Allocate) -> Iterator[np.ndarray]:
        config, policy, dtype = self._config, self._policy, self._config.weights.dtype
        size = bucket_size(weight_bytes(policy.architecture, dtype))
        kept = float32_names(policy.architecture)
        if not sends_adapters(config):
            tensors = export_weights(policy, share=self._share)
            yield from as_buckets(tensors, dtype, size, allocate, kept)
            return
        if self._frozen is None:
            tensors = export_weights(policy, share=self._share, merges_adapters=False)
            self._frozen = list(as_buckets(tensors, frozen_dtype(config), size, in_float32=kept))
        yield from self._frozen
        ours = {name: x for name, x in adapter_factors(policy).items() if name in self._share.own}
        yield adapter_bucket(ours, config.lora.alpha / config.lora.rank, dtype)
