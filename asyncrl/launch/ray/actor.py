"""A Ray actor holds one node's devices for one team, such as the learner, and runs its roles there.

Roles are its subprocesses and not actors themselves, so that they die, freeze and restart exactly
as they do under the local launcher.
"""

import os
import socket
from dataclasses import dataclass

import msgspec

from asyncrl.config import Config
from asyncrl.launch import network
from asyncrl.launch.environment import RoleResources, environment_of
from asyncrl.launch.fleet import ProcessState
from asyncrl.launch.host import Host
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.placement import NodeAllocation
from asyncrl.role import RoleSpec


@dataclass(frozen=True)
class Location:
    """A location names the node that an actor runs on, and its address for the other roles."""

    host: str
    node_id: str
    ip: str


class NodeActor:
    """A node actor starts, watches and kills the roles of one allocation."""

    def __init__(
        self,
        config: Config,
        allocation: NodeAllocation,
        ranks_on_node: int,
        defaults: dict[str, str],
    ):
        self._config, self._allocation, self._ranks_on_node = config, allocation, ranks_on_node
        self._defaults = defaults
        self._host = Host(Janitor())

    def locate(self) -> Location:
        import ray

        interface = self._config.cluster.interface
        ip = network.address_of(interface) if interface else ray.util.get_node_ip_address()
        return Location(socket.gethostname(), ray.get_runtime_context().get_node_id(), ip)

    def environment(self, kind: str, index: int) -> dict[str, str]:
        """Return the environment variables of a role on this node."""
        gpus = []
        if self._config.run.device == "cuda":
            # Ray has set this to our GPUs, in any order. Neighbours have the fastest links.
            gpus = sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(","), key=lambda x: (len(x), x))
        local_rank = index - self._allocation.first_rank if kind == "learner" else 0
        resources = RoleResources(
            gpus, local_rank, network.interface_of(self.locate().ip), self._ranks_on_node
        )
        return self._defaults | environment_of(self._config, kind, resources)

    def run_only(self, wanted: list[RoleSpec]) -> dict[str, ProcessState]:
        """Make these the roles that run here, and return their states.

        The call is safe to repeat, as Ray may after a network fault.
        """
        attempts = {spec.name: spec.attempt for spec in wanted}
        running = self._host.specs
        self._host.kill([name for name in running if attempts.get(name) != running[name].attempt])
        for spec in wanted:
            if spec.name not in running:
                here = msgspec.structs.replace(spec, ip=self.locate().ip)
                self._host.start(here, self.environment(spec.kind, spec.index))
        return {name: self._host.state(name) for name in running}

    def stacks(self) -> dict[str, str]:
        return self._host.stacks()
