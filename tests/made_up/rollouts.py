"""A real rollouter talks to the queue's real `Groups` over a socket, and a script samples."""

import io
import time
import unittest.mock
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from asyncrl.config.live import LiveSettings
from asyncrl.models.source import open_architecture
from asyncrl.queue.groups import Groups
from asyncrl.queue.state import QueueState, decode_state, pack_state, write_state
from asyncrl.queue.workload import DrawnPrompt
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.interface import Output
from asyncrl.rollout.rollouter import Rollouter, SourceRunners
from asyncrl.trajectory import Ints, Prompt
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener
from tests.support.emulated.replica import Rewards

KEY = b"made-up"
ROW = '{"row": {}, "prompt": null, "answer": null}'


def fingerprints(tokens):
    """Return what the made-up stream must hold for a response with these ids."""
    return [[place, sum(tokens) + 0.5] for place in range(len(tokens))]


class ScriptedEngine:
    """It answers each request with the next of the scripts, one token at a time."""

    def __init__(self, scripts):
        self._scripts, self._running = iter(scripts), []

    def submit(self, request):
        self._running.append((request, list(next(self._scripts))))

    def cancel(self, request_id):
        self._running = [entry for entry in self._running if entry[0].id != request_id]

    def wind_up(self, request_id):
        for request, left in self._running:
            if request.id == request_id:
                del left[2:]

    def poll(self):
        outputs = []
        for request, left in self._running:
            token, finish = left.pop(0), None if left else "stop"
            request.extend([token])
            # Whatever stream is asked for, it reports the ids of its inputs.
            wanted = request.wanted_streams.items()
            streams = {name: bytes(request.context[known:-1]) for name, known in wanted}
            outputs.append(
                Output(request.id, [token], [-4.0], 0, finish, streams if finish else {})
            )
        self._running = [(request, left) for request, left in self._running if left]
        return outputs


def new_queue(config, state=None):
    def draw(group):
        return DrawnPrompt(0, Prompt("made-up", group, Ints([3, 7, 10 + group]), ROW))

    workload = SimpleNamespace(
        draw=draw,
        sampling_for=lambda *_: m.Sampling(config.rollout.max_new_tokens, 1.0),
        reward_for=lambda group, index, scored: scored,
    )
    return Groups(config, LiveSettings.of(config), state or QueueState(), workload)


def restarted(config, queue):
    """Return the queue that a checkpoint of this one gives."""
    groups = list(queue.by_id.values())
    state = QueueState(queue.scheduler.state, groups, live=LiveSettings.of(config))
    return new_queue(config, decode_state(stored_bytes(pack_state(state))))


def run_replica(
    config, queue, scripts, episodes=None, is_lost_at=lambda message: False, scorers=None
):
    """Serve the queue's tasks, and return the messages that arrived before the replica was lost."""
    folder = Path(config.model.path)
    model = ModelFacts("", open_architecture(config.model), [], 3, 100, [])
    with closing(Listener(KEY)) as listener:
        spec = SimpleNamespace(
            model=model, queue=listener.address, name="replica", attempt=0, ip="", index=0
        )
        role = SimpleNamespace(
            spec=spec,
            config=config,
            key=KEY,
            folder=SimpleNamespace(model_files=folder),
            heartbeat=unittest.mock.Mock(),
        )
        weights = SimpleNamespace(relay="", is_fetching=False, poll=lambda: None)
        runners = replace(scorers or SourceRunners(Rewards()), episodes=episodes)
        rollouter = Rollouter(role, ScriptedEngine(scripts), weights, [runners])
        rollouter.version = 0
        with closing(rollouter.queue):
            ((peer, _),) = listener.receive(30)
            queue.scheduler.replica_serves("replica", 0)
            for message in m.Sample.all_for([task for _, task in queue.dispatch()]):
                listener.send(peer, message)
            arrived = _exchange(rollouter, listener, queue, is_lost_at)
    queue.scheduler.replica_lost("replica")
    return arrived


def _exchange(rollouter, listener, queue, is_lost_at):
    handlers = {
        m.Begin: queue.begin,
        m.Chunk: queue.add_chunk,
        m.StreamPart: queue.add_part,
        m.Branch: queue.add_part,
        m.EpisodeSummary: queue.add_part,
        m.Scored: queue.add_score,
        m.GroupScored: queue.add_group_score,
    }
    arrived, deadline = [], time.monotonic() + 60
    while queue.scheduler.leases:
        assert time.monotonic() < deadline, "The rollouter did not finish its tasks."
        rollouter.work_once()
        for peer, received in listener.receive(0.002):
            for message in received.chunks if isinstance(received, m.Chunks) else [received]:
                if is_lost_at(message):
                    return arrived
                if type(message) in handlers:
                    handlers[type(message)](message)
                    arrived.append(message)
            while queue.to_score:
                listener.send(peer, queue.to_score.pop()[1])
    return arrived


def stored_bytes(packed):
    write_state(file := io.BytesIO(), packed, lambda: None)
    return file.getvalue()
