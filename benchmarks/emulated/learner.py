"""An emulated learner. It takes the real one's rounds, and waits for as long as they would take."""

import time

from asyncrl.config.schedule import is_published
from asyncrl.learner.rounds import RoundPlanner
from asyncrl.metrics.spans import pass_size
from asyncrl.plan.costs import Costs
from asyncrl.role import Role
from asyncrl.trajectory import Group
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection
from benchmarks.emulated import read_emulation


def main(role: Role) -> None:
    emulation, config, version = read_emulation(), role.config, 0
    costs, speed = emulation.costs, emulation.speed
    config.learner.data_parallel = emulation.copies
    queue = Connection(role.spec.queue, role.key)
    planner = RoundPlanner(config, queue)
    role.pulse.announce_ready()
    queue.send(m.LearnerHello())
    queue.send(m.Published(0, []))
    while True:
        planned = planner.next_round()
        if not planned.groups:
            continue
        queue.send(m.Busy(True))
        time.sleep(round_s(planned.groups, costs, emulation.copies) / speed)
        if planned.closes_step:
            version += 1
            time.sleep(costs.update_s / speed)
            queue.send(m.StepDone(version, False, {}))
            if is_published(config, version):
                time.sleep(costs.publish_s / speed)
                queue.send(m.Published(version, []))
        queue.send(m.Busy(False))
        role.pulse.advance()


def round_s(groups: list[Group], costs: Costs, copies: int) -> float:
    """The copies share the work evenly, but not a response."""

    def pass_s(group: Group, lengths: list[int]) -> float:
        tokens, pairs = pass_size(len(group.prompt.tokens), lengths, shares=True)
        return costs.train_token_s * tokens + costs.train_pair_s * pairs

    total_s = longest_s = 0.0
    for group in groups:
        lengths = [len(response.tokens) for response in group.trajectories]
        total_s += pass_s(group, lengths)
        longest_s = max(longest_s, pass_s(group, [max(lengths)]))
    return costs.train_round_s + max(total_s / copies, longest_s)
