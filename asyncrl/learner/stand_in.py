"""For `asyncrl eval`: publishes a model's files as version 0, in the learner's place."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save

from asyncrl.models.architecture import tensor_shapes
from asyncrl.models.folder import stored_tensors
from asyncrl.role import Role
from asyncrl.weights.sender import BUCKET_BYTES, WeightSender
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection


def main(role: Role) -> None:
    role.pulse.doing = "reading the model"
    sender = WeightSender(role.key, role.spec.ip)
    sender.offer(0, list(_buckets(role)), keep=True)
    queue = Connection(role.spec.queue, role.key)
    for message in (m.LearnerHello(), m.Published(0, [sender.address]), m.LearnerDone()):
        queue.send(message)
    role.pulse.doing = "waiting for the evaluation to end"
    role.pulse.announce_ready()
    while True:  # until the driver ends the process
        time.sleep(60)


def _buckets(role: Role) -> Iterator[bytes]:
    stored = stored_tensors(Path(role.spec.model.weights))
    bucket = {}
    for name in tensor_shapes(role.spec.model.architecture):
        with safe_open(stored[name].file, framework="pt") as file:
            bucket[name] = file.get_tensor(name).to(getattr(torch, role.config.weights.dtype))
        if sum(tensor.nbytes for tensor in bucket.values()) >= BUCKET_BYTES:
            yield save(bucket, metadata={"format": "pt"})
            bucket = {}
    if bucket:
        yield save(bucket, metadata={"format": "pt"})
