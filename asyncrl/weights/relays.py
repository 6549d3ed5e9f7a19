"""Who gets a version from whom."""

FAN_OUT = 2


def relay_routes(replicas: list[tuple[str, str]]) -> list[list[str]]:
    """For each replica, given as its host and relay, the relays to ask before the learner.

    The first replica on a host fetches for the others there. Those first ones form a tree, whose
    root alone asks the learner. A route goes on up to the root, in case a relay on it is dead.
    """
    leaders: dict[str, list[str]] = {}  # by host: its first replica, and then that one's route
    tree: list[list[str]] = []
    routes = []
    for host, relay in replicas:
        if host in leaders:
            routes.append(leaders[host])
        else:
            route = tree[(len(tree) - 1) // FAN_OUT] if tree else []
            leaders[host] = [relay, *route]
            tree.append(leaders[host])
            routes.append(route)
    return routes
