"""How a layout falls onto nodes. A device is a GPU, or in a CPU run, one rank's slot."""

from dataclasses import dataclass

from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError

USUAL_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class NodeAllocation:
    """What one node gives to the learner, or to one replica."""

    team: str  # "learner", or a replica's name
    first_rank: int
    devices: int


def devices_of(config: Config) -> int:
    return config.learner_ranks + config.rollout.replicas * config.rollout.tensor_parallel


def learner_shares(config: Config, per_node: int) -> list[NodeAllocation]:
    """Megatron numbers ranks by TP, CP, DP and then PP, so these keep each TP group on a node."""
    learner = config.learner
    size = per_node // learner.tensor_parallel * learner.tensor_parallel or per_node
    starts = range(0, config.learner_ranks, size)
    return [NodeAllocation("learner", first, min(size, learner.ranks - first)) for first in starts]


def replica_shares(config: Config, replica: int, per_node: int) -> list[NodeAllocation]:
    """SGLang wants equally many ranks on each of a server's nodes."""
    ranks = config.rollout.tensor_parallel
    size = max(size for size in range(1, per_node + 1) if ranks % size == 0)
    return [NodeAllocation(f"rollout-{replica}", first, size) for first in range(0, ranks, size)]


def teams_of(config: Config, replicas: int, per_node: int) -> list[list[NodeAllocation]]:
    rollout = [replica_shares(config, replica, per_node) for replica in range(replicas)]
    return [team for team in [learner_shares(config, per_node), *rollout] if team]


def pack_nodes(
    teams: list[list[NodeAllocation]], supply: list[int]
) -> list[list[NodeAllocation]] | None:
    """The shares on each node, those of one team on different ones. None if they do not fit."""
    nodes: list[list[NodeAllocation]] = [[] for _ in supply]
    free = list(supply)
    for team in teams:
        unused = list(range(len(supply)))
        for share in team:
            node = next((node for node in unused if free[node] >= share.devices), None)
            if node is None:
                return None
            unused.remove(node)
            free[node] -= share.devices
            nodes[node].append(share)
    return nodes


def planned_nodes(config: Config) -> list[list[NodeAllocation]]:
    """The fewest nodes that take the layout."""
    per_node = config.cluster.gpus_per_node or USUAL_GPUS_PER_NODE
    teams = teams_of(config, config.rollout.replicas, per_node)
    nodes = pack_nodes(teams, [per_node] * sum(map(len, teams)))
    assert nodes is not None
    return [shares for shares in nodes if shares]


def check_local_gpus(config: Config, replicas: int, visible: int) -> None:
    needed = max(1, config.learner_ranks)  # an embedded engine can share the learner's
    if config.rollout.engine == "sglang":
        needed = config.learner_ranks + replicas * config.rollout.tensor_parallel
    if config.run.device == "cuda" and needed > visible:
        raise ConfigError(
            f"This layout needs {needed} GPUs, and {visible} are visible. Make it smaller, or "
            "set run.device=cpu."
        )
