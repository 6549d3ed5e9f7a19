"""Under the local launcher, every role runs on this machine and listens on loopback."""

import os

from asyncrl.config import Config
from asyncrl.config.distillation import teacher_devices
from asyncrl.launch.environment import RoleResources, environment_of
from asyncrl.launch.fleet import ProcessState
from asyncrl.launch.host import Host
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.placement import check_local_gpus, devices_of
from asyncrl.role import RoleSpec
from asyncrl.wire.sockets import LOOPBACK


class LocalLauncher:
    ip = LOOPBACK
    exit_delay_s = 0.15
    nodes_per_replica = 1

    def __init__(self, config: Config, janitor: Janitor) -> None:
        self._config = config
        self._host = Host(janitor)
        self._gpus = visible_gpus() if config.run.device == "cuda" else []

    def reserve(self, replicas: int) -> None:
        check_local_gpus(self._config, replicas, len(self._gpus))
        # Roles that start from now on share the machine's cores with this many replicas.
        resized = self._config.model_copy(deep=True)
        resized.rollout.replicas = replicas
        self._config = resized.freeze()

    def start(self, spec: RoleSpec) -> None:
        resources = local_resources(self._config, spec.kind, spec.index, self._gpus)
        self._host.start(spec, environment_of(self._config, spec.kind, resources))

    def states(self) -> dict[str, ProcessState]:
        return {name: self._host.state(name) for name in self._host.specs}

    def kill(self, names: list[str]) -> None:
        self._host.kill(names)

    def stacks(self) -> dict[str, str]:
        return self._host.stacks()

    def close(self) -> None:
        self.kill(list(self._host.specs))


def local_resources(config: Config, kind: str, index: int, visible: list[str]) -> RoleResources:
    """Choose a role's GPUs on this machine.

    The learner's come first, and then the teachers', so that replicas can be added. Embedded
    teachers and replicas wrap around, and so use the same GPUs if they must.
    """
    ranks, size = config.learner_ranks, config.rollout.tensor_parallel
    ranks_on_node = devices_of(config)
    if kind == "learner":
        return RoleResources(visible[:ranks], index, "lo", ranks_on_node)
    gpus = []
    first = ranks + teacher_devices(config) + index * size
    if kind == "teacher":
        size = config.teacher.tensor_parallel
        first = ranks + index * size
    if kind in ("rollout", "teacher") and visible:
        gpus = [visible[number % len(visible)] for number in range(first, first + size)]
    return RoleResources(gpus, 0, "lo", ranks_on_node)


def visible_gpus() -> list[str]:
    """List the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(gpu) for gpu in range(count)]
