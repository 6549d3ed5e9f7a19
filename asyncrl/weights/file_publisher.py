"""For `asyncrl eval`, this role publishes a model's files as version 0, in the learner's place."""

import time

from asyncrl.models.architecture import float32_names, weight_bytes
from asyncrl.models.tensors import read_model
from asyncrl.role import Role
from asyncrl.weights.buckets import as_buckets, bucket_size
from asyncrl.weights.sender import WeightSender
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection


def main(role: Role) -> None:
    """Offer the model's files to the replicas until the driver ends the process."""
    role.heartbeat.doing = "reading the model"
    sender = WeightSender(role.key, role.spec.ip)
    dtype = role.config.weights.dtype
    size = bucket_size(weight_bytes(role.spec.model.architecture, dtype))
    tensors = read_model(role.spec.model.stored, role.spec.model.architecture)
    kept = float32_names(role.spec.model.architecture)
    sender.offer(0, as_buckets(tensors, dtype, size, in_float32=kept), keep=True)
    queue = Connection(role.spec.queue, role.key)
    for message in (m.LearnerHello(), m.Published(0, [sender.address]), m.LearnerDone()):
        queue.send(message)
    role.heartbeat.doing = "waiting for the evaluation to end"
    role.heartbeat.announce_ready()
    while True:  # until the driver ends the process
        time.sleep(60)
