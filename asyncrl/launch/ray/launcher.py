"""The learner, each replica and each teacher's server get a Ray placement group.

The queue runs beside the driver. Import this only once `connect.connected` has been entered.
"""

import contextlib
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from asyncrl.config import Config
from asyncrl.config.distillation import teacher_devices
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch import network
from asyncrl.launch.environment import RoleResources, environment_of
from asyncrl.launch.fleet import ProcessState
from asyncrl.launch.host import Host
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.placement import (
    NodeAllocation,
    learner_allocations,
    pack_nodes,
    replica_allocations,
    teams_of,
)
from asyncrl.launch.ray.actor import NodeActor
from asyncrl.launch.ray.actor_client import NodeActorClient
from asyncrl.launch.ray.connect import JOB_ADDRESS
from asyncrl.role import RoleSpec

RESERVE_S = 10
ANSWER_S = 10
INHERITED = ("ASYNCRL_SGLANG_PYTHON",)  # nodes that lack these variables take the driver's


@dataclass(frozen=True)
class PlacedTeam:
    """A placed team has its placement group, and an actor on each of its nodes."""

    group: Any
    clients: list[NodeActorClient]


class RayLauncher:
    exit_delay_s = 1.0

    def __init__(self, config: Config, janitor: Janitor) -> None:
        interface = config.cluster.interface
        self.ip = network.address_of(interface) if interface else ray.util.get_node_ip_address()
        self.teams: dict[str, PlacedTeam] = {}
        self._config = config
        self._host = Host(janitor)
        self._resource = "GPU" if config.run.device == "cuda" else "CPU"
        self._per_node = config.cluster.gpus_per_node or max(1, *self._supply())
        self.nodes_per_replica = len(replica_allocations(config, 0, self._per_node))

    def reserve(self, replicas: int) -> None:
        wanted = {allocations[0].team: allocations for allocations in self._teams_for(replicas)}
        new = [name for name in wanted if name not in self.teams]
        if new and pack_nodes(list(wanted.values()), self._supply()) is None:
            raise ConfigError(self._explain_shortage(replicas))
        try:
            for name in new:  # one by one, so that no replica takes a node that the learner needs
                self._place(wanted[name], replicas)
            self._check_addresses(new)
        except ConfigError:
            self._release([name for name in new if name in self.teams])
            raise
        self._release([name for name in self.teams if name not in wanted])

    def client_of(self, kind: str, index: int, node: int = 0) -> NodeActorClient:
        """Return the client of the actor that runs this learner rank, or this node of a team."""
        if kind != "learner":
            return self.teams[f"{kind}-{index}"].clients[node]
        return [
            client
            for client in self.teams["learner"].clients
            if client.allocation.first_rank <= index
        ][-1]

    def start(self, spec: RoleSpec) -> None:
        if spec.kind in ("learner", "rollout", "teacher"):
            self.client_of(spec.kind, spec.index, spec.node).start(spec)
        else:
            resources = RoleResources([], 0, network.interface_of(self.ip), self._per_node)
            self._host.start(spec, environment_of(self._config, spec.kind, resources))

    def states(self) -> dict[str, ProcessState]:
        states = {name: self._host.state(name) for name in self._host.specs}
        for client in self._clients():
            client.poll()
            states |= client.states
        return states

    def kill(self, names: list[str]) -> None:
        self._host.kill([name for name in names if name in self._host.specs])
        for client in self._clients():
            client.kill(names)
        if any(name.startswith("learner") for name in names):
            self._settle()  # an old rank must not write into the checkpoint of a new one

    def stacks(self) -> dict[str, str]:
        calls = [client.actor.stacks.remote() for client in self._clients()]
        stacks = self._host.stacks()
        for call in ray.wait(calls, num_returns=len(calls), timeout=ANSWER_S)[0]:
            stacks |= ray.get(call)
        return stacks

    def close(self) -> None:
        self._host.kill(list(self._host.specs))
        self._release(list(self.teams))  # each actor's janitor ends what is left there

    def _clients(self) -> list[NodeActorClient]:
        return [client for team in self.teams.values() for client in team.clients]

    def _settle(self) -> None:
        deadline = time.monotonic() + ANSWER_S
        while time.monotonic() < deadline:
            unsettled = [client for client in self._clients() if not client.is_settled]
            if not unsettled:
                return
            with contextlib.suppress(RunError):  # `states` raises the error, if the run goes on
                for client in unsettled:
                    client.poll()
            time.sleep(0.02)

    def _teams_for(self, replicas: int) -> list[list[NodeAllocation]]:
        return teams_of(self._config, replicas, self._per_node)

    def _supply(self) -> list[int]:
        return sorted(self._devices_by_node().values())

    def _devices_by_node(self) -> dict[str, int]:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        return {node["NodeID"]: int(node["Resources"].get(self._resource, 0)) for node in nodes}

    def _place(self, allocations: list[NodeAllocation], replicas: int) -> None:
        bundles = [{self._resource: float(allocation.devices)} for allocation in allocations]
        labels: list[dict[str, str]] = [{} for _ in allocations]
        if allocations[0].team == "learner" and JOB_ADDRESS in os.environ:
            # The learner goes beside the queue, since losing either one's node costs the same.
            # In a cluster that is not ours, the driver's node may have no room.
            labels[0]["ray.io/node-id"] = ray.get_runtime_context().get_node_id()
        if allocations[0].team.startswith("teacher") and JOB_ADDRESS in os.environ:
            # Ray would choose the emptiest node, which may be a spare one for further replicas.
            labels[0]["ray.io/node-id"] = self._fullest_node_with(allocations[0].devices)
        group = ray.util.placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=labels)
        team = self.teams[allocations[0].team] = PlacedTeam(group, [])
        if not group.wait(RESERVE_S):
            raise ConfigError(self._explain_shortage(replicas))
        ranks = sum(allocation.devices for each in self._teams_for(replicas) for allocation in each)
        defaults = {name: os.environ[name] for name in INHERITED if name in os.environ}
        for bundle, allocation in enumerate(allocations):
            actor_class: Any = ray.remote(NodeActor).options(
                num_cpus=allocation.devices if self._resource == "CPU" else 0,
                num_gpus=allocation.devices if self._resource == "GPU" else 0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                max_restarts=-1,  # the supervisor decides how often a role may restart
                max_task_retries=-1,
            )
            actor = actor_class.remote(
                self._config, allocation, min(ranks, self._per_node), defaults
            )
            team.clients.append(NodeActorClient(actor, allocation))

    def _fullest_node_with(self, devices: int) -> str:
        """Of the nodes on which our teams leave so many devices free, name the fullest."""
        free = self._devices_by_node()
        for team in self.teams.values():
            nodes = ray.util.placement_group_table(team.group)["bundles_to_node_id"]
            for bundle, client in enumerate(team.clients):
                free[nodes[bundle]] -= client.allocation.devices
        return min(free, key=lambda node: (free[node] < devices, free[node]))

    def _check_addresses(self, names: list[str]) -> None:
        calls = [
            client.actor.locate.remote() for name in names for client in self.teams[name].clients
        ]
        try:
            locations = ray.get(calls, timeout=self._config.faults.start_s)
        except ray.exceptions.RayError as error:
            reason = getattr(error, "cause", error)
            raise ConfigError(f"A node of the Ray cluster cannot run asyncrl: {reason}") from None
        addresses = {socket.gethostname(): self.ip} | {at.host: at.ip for at in locations}
        if len(addresses) > 1:
            for host, ip in addresses.items():
                network.refuse_loopback(host, ip)

    def _release(self, names: list[str]) -> None:
        for name in names:
            ray.util.remove_placement_group(self.teams.pop(name).group)  # this also ends its actors

    def _explain_shortage(self, replicas: int) -> str:
        learner = _sizes(learner_allocations(self._config, self._per_node))
        replica = _sizes(replica_allocations(self._config, 0, self._per_node))
        needed = self._config.learner_ranks + replicas * self._config.rollout.tensor_parallel
        teachers = teacher_devices(self._config)
        for_teachers = f"{teachers} for teachers, " if teachers else ""
        supply = self._supply()
        free = int(ray.available_resources().get(self._resource, 0))
        return (
            f"The layout does not fit. It needs {needed + teachers} {self._resource}s: {learner} "
            f"for the learner, {for_teachers}and {replica} for each of {replicas} replicas, with "
            f"each part whole on a node. The cluster has {sum(supply)} "
            f"({' + '.join(map(str, supply))} by node), of which {free} are free."
        )


def _sizes(allocations: list[NodeAllocation]) -> str:
    return " + ".join(str(allocation.devices) for allocation in allocations) or "none"
