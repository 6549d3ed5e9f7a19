"""This module places a layout on nodes. A device is a GPU, or in a CPU run, one rank's slot.

A team is the learner or one replica, and has one allocation on each of its nodes.
"""

from dataclasses import dataclass

from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError

USUAL_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class NodeAllocation:
    """An allocation is the devices that one node gives to the learner, or to one replica."""

    team: str  # "learner", or a replica's name
    first_rank: int
    devices: int


def devices_of(config: Config) -> int:
    """Count the devices that the learner and all replicas take together."""
    return config.learner_ranks + config.rollout.replicas * config.rollout.tensor_parallel


def learner_allocations(config: Config, per_node: int) -> list[NodeAllocation]:
    """Divide the learner's ranks among nodes, keeping each tensor-parallel group on one.

    That holds because Megatron numbers ranks by TP, CP, DP and then PP.
    """
    learner = config.learner
    size = per_node // learner.tensor_parallel * learner.tensor_parallel or per_node
    starts = range(0, config.learner_ranks, size)
    return [NodeAllocation("learner", first, min(size, learner.ranks - first)) for first in starts]


def replica_allocations(config: Config, replica: int, per_node: int) -> list[NodeAllocation]:
    """Divide a replica's ranks among nodes, equally many on each, as SGLang requires."""
    ranks = config.rollout.tensor_parallel
    size = max(size for size in range(1, per_node + 1) if ranks % size == 0)
    return [NodeAllocation(f"rollout-{replica}", first, size) for first in range(0, ranks, size)]


def teams_of(config: Config, replicas: int, per_node: int) -> list[list[NodeAllocation]]:
    """List the allocations of the learner, if the run has one, and then of each replica."""
    rollout = [replica_allocations(config, replica, per_node) for replica in range(replicas)]
    return [team for team in [learner_allocations(config, per_node), *rollout] if team]


def pack_nodes(
    teams: list[list[NodeAllocation]], supply: list[int]
) -> list[list[NodeAllocation]] | None:
    """Return the allocations on each node, or None if they do not fit.

    `supply` counts each node's devices. The allocations of one team go to different nodes.
    """
    nodes: list[list[NodeAllocation]] = [[] for _ in supply]
    free = list(supply)
    for team in teams:
        unused = list(range(len(supply)))
        for allocation in team:
            node = next((node for node in unused if free[node] >= allocation.devices), None)
            if node is None:
                return None
            unused.remove(node)
            free[node] -= allocation.devices
            nodes[node].append(allocation)
    return nodes


def fewest_nodes(config: Config) -> list[list[NodeAllocation]]:
    """Return the allocations on each of the fewest nodes that take the layout."""
    per_node = config.cluster.gpus_per_node or USUAL_GPUS_PER_NODE
    teams = teams_of(config, config.rollout.replicas, per_node)
    nodes = pack_nodes(teams, [per_node] * sum(map(len, teams)))
    assert nodes is not None
    return [allocations for allocations in nodes if allocations]


def check_local_gpus(config: Config, replicas: int, visible: int) -> None:
    """Raise ConfigError if this machine has too few GPUs for the learner and these replicas."""
    needed = max(1, config.learner_ranks)  # an embedded engine can use the learner's GPUs
    if config.rollout.engine == "sglang":
        needed = config.learner_ranks + replicas * config.rollout.tensor_parallel
    if config.run.device == "cuda" and needed > visible:
        raise ConfigError(
            f"This layout needs {needed} GPUs, and {visible} are visible. Make it smaller, or "
            "set run.device=cpu."
        )
