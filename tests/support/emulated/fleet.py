"""One process plays all replicas, each a real rollouter with its own connection to the queue."""

import dataclasses
import gc
import time
from types import SimpleNamespace

from msgspec.structs import replace

from asyncrl.config.live import LiveSettings
from asyncrl.role import Role
from asyncrl.rollout.rollouter import Rollouter, SourceRunners
from asyncrl.wire import messages as m
from tests.support.emulated import Emulation, read_emulation
from tests.support.emulated.replica import Engine, Rewards, Weights

POLL_S = 0.005


def main(role: Role) -> None:
    gc.set_threshold(1_000_000)  # or the collector keeps walking through every live response
    emulation = read_emulation()
    rollouters = [_rollouter(role, index, emulation) for index in range(emulation.replicas)]
    role.heartbeat.announce_ready()
    while True:
        began = time.monotonic()
        for rollouter in rollouters:
            rollouter.work_once()
        time.sleep(max(0.0, began + POLL_S - time.monotonic()))


def _rollouter(role: Role, index: int, emulation: Emulation) -> Rollouter:
    engine = Engine(emulation.costs, emulation.speed, role.config)
    weights = Weights(emulation.costs.fetch_s / emulation.speed)
    own_role = dataclasses.replace(role, spec=replace(role.spec, index=index))
    rollouter = Rollouter(own_role, engine, weights, [SourceRunners(Rewards())])
    # No reward reads the text.
    rollouter.decoder.tokenizer = SimpleNamespace(decode=lambda *_, **__: "")
    queue, receive = rollouter.queue, rollouter.queue.receive
    queue.receive = lambda timeout_s: receive(0)  # an idle replica must not hold up the others
    # The driver has started one replica, so the queue would drain all others.
    queue.send(m.Retune(replace(LiveSettings.of(role.config), replicas=emulation.replicas)))
    return rollouter
