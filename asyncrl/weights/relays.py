"""Replicas pass each version on to one another. This module decides who asks whom."""

FAN_OUT = 2


def relay_chains(replicas: list[tuple[str, str]]) -> list[list[str]]:
    """List for each replica, given as its host and relay, the relays to ask before the learner.

    The first replica on a host fetches for the others there. Those first ones form a tree, whose
    root alone asks the learner. A chain goes on up to the root, in case a relay in it is dead.
    """
    leaders: dict[str, list[str]] = {}  # by host: its first replica, then that replica's chain
    tree: list[list[str]] = []
    chains = []
    for host, relay in replicas:
        if host in leaders:
            chains.append(leaders[host])
        else:
            chain = tree[(len(tree) - 1) // FAN_OUT] if tree else []
            leaders[host] = [relay, *chain]
            tree.append(leaders[host])
            chains.append(chain)
    return chains
