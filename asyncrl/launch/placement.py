"""This module places a layout on nodes. A device is a GPU, or in a CPU run, one rank's slot.

A team is the learner, one replica or one teacher's server. It has one allocation on each of its
nodes.
"""

from dataclasses import dataclass

from asyncrl.config.distillation import teacher_devices, teacher_servers
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError

USUAL_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class NodeAllocation:
    """An allocation is the devices that one node gives to one team."""

    team: str  # "learner", or the name of a replica or of a teacher's server
    first_rank: int
    devices: int


def devices_of(config: Config) -> int:
    """Count the devices that the learner, the teachers and all replicas take together."""
    sampling = config.replicas * config.rollout.tensor_parallel
    return config.learner_ranks + teacher_devices(config) + sampling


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


def teacher_teams(config: Config, per_node: int) -> list[list[NodeAllocation]]:
    """Give each server of a teacher one allocation, since none spans nodes."""
    ranks, servers = config.teacher.tensor_parallel, len(teacher_servers(config))
    if servers and ranks > per_node:
        raise ConfigError(
            f"teacher.tensor_parallel={ranks} does not fit on a node of {per_node} devices. "
            "Correct cluster.gpus_per_node, or serve the teacher yourself and give its URL."
        )
    return [[NodeAllocation(f"teacher-{number}", 0, ranks)] for number in range(servers)]


def teams_of(config: Config, replicas: int, per_node: int) -> list[list[NodeAllocation]]:
    """List the allocations of the learner, if the run has one, and then of the other teams.

    Of those, the larger come first, since Ray spreads small ones over the nodes that they need.
    """
    rollout = [replica_allocations(config, replica, per_node) for replica in range(replicas)]
    others = sorted([*teacher_teams(config, per_node), *rollout], key=lambda x: -x[0].devices)
    return [team for team in [learner_allocations(config, per_node), *others] if team]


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
    teams = teams_of(config, config.replicas, per_node)
    nodes = pack_nodes(teams, [per_node] * sum(map(len, teams)))
    assert nodes is not None
    return [allocations for allocations in nodes if allocations]


def check_local_gpus(config: Config, replicas: int, visible: int) -> None:
    """Raise ConfigError if this machine has too few GPUs for the run with so many replicas."""
    needed = max(
        1, config.learner_ranks
    )  # embedded engines and teachers can use the learner's GPUs
    if config.rollout.engine == "sglang":
        needed = config.learner_ranks + replicas * config.rollout.tensor_parallel
        needed += teacher_devices(config)
    if config.run.device == "cuda" and needed > visible:
        raise ConfigError(
            f"This layout needs {needed} GPUs, and {visible} are visible. Make it smaller, or "
            "set run.device=cpu."
        )
