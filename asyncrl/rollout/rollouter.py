"""The rollouter's loop: tasks in, chunks and scores out, and new weights in between."""

import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from asyncrl.rewards.pool import RewardPool, Score
from asyncrl.role import Role
from asyncrl.rollout.engines import start_engine
from asyncrl.rollout.engines.interface import Engine, Output, Request
from asyncrl.trajectory import Trajectory
from asyncrl.weights.receiver import WeightReceiver
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

MAX_CHUNK_AGE_S = 2.0  # so that the queue hears of slow responses too


@dataclass
class Stream:
    """A task, and how much of its trajectory the queue has."""

    task: m.Task
    sent: int
    sent_at: float = field(default_factory=time.monotonic)

    @property
    def trajectory(self) -> Trajectory:
        return self.task.so_far


def main(role: Role) -> None:
    rewards = RewardPool(role.config.reward, role.config.faults.start_s)
    role.staging.mkdir()
    role.pulse.doing = f"starting its {role.config.rollout.engine} engine"
    with closing(rewards), closing(start_engine(role)) as engine:
        Rollouter(role, engine, rewards).serve()


class Rollouter:
    def __init__(self, role: Role, engine: Engine, rewards: RewardPool) -> None:
        self.settings = role.config.rollout
        self.pulse = role.pulse
        self.engine = engine
        self.rewards = rewards
        self.tokenizer = Tokenizer.from_file(str(role.folder.model_files / "tokenizer.json"))
        self.weights = WeightReceiver(
            role.staging / "weights", role.key, role.spec.model.architecture, role.pulse.advance
        )
        self.version = -1
        self.sampling: dict[int, Stream] = {}  # by lease
        self.scoring: list[tuple[Stream, Future[Score]]] = []
        self.queue = Connection(role.spec.queue, role.key)
        self.queue.send(m.ReplicaHello(role.spec.name, role.spec.attempt))

    def serve(self) -> None:
        """Runs until the driver ends the process."""
        self.pulse.ready = True
        while True:
            self._read_queue()
            self._swap_weights()
            self.pulse.doing = self._activity()
            for output in self.engine.poll():
                self._add_output(output)
            self._send_scores()

    def _read_queue(self) -> None:
        expects_more = self.scoring or self.weights.is_fetching
        wait_s = 0 if self.sampling else 0.002 if expects_more else 0.1
        for message in self.queue.receive(wait_s):
            if isinstance(message, m.Serve):
                self.weights.want(message)
            elif isinstance(message, m.Sample):
                for task in message.tasks:
                    self._start(task)

    def _swap_weights(self) -> None:
        if staged := self.weights.poll():
            self.pulse.doing = f"waiting for its engine to load version {staged.version}"
            self.engine.load(staged.folder, staged.version)
            self.version = staged.version
            self.queue.send(m.Serving(self.version))
            self.pulse.advance()

    def _start(self, task: m.Task) -> None:
        """The one path for a new trajectory, another replica's, and one from before a restart."""
        stream = Stream(task, sent=len(task.so_far.tokens))
        remaining = self.settings.max_new_tokens - stream.sent
        if stream.trajectory.finish is None and remaining > 0:
            context = [*task.prompt.tokens, *stream.trajectory.tokens]
            temperature = 0.0 if task.greedy else self.settings.temperature
            self.engine.submit(Request(task.lease, context, remaining, temperature))
            self.sampling[task.lease] = stream
        else:
            self._finish(stream, stream.trajectory.finish or "length")

    def _add_output(self, output: Output) -> None:
        self.pulse.advance()
        stream = self.sampling[output.id]
        trajectory = stream.trajectory
        if len(trajectory.tokens) > stream.sent and trajectory.versions[-1] != output.version:
            self._send_chunk(stream)  # a chunk holds one version
        trajectory.extend(output.tokens, output.logprobs, output.version)
        is_full = len(trajectory.tokens) - stream.sent >= self.settings.chunk_tokens
        if output.finish is not None:
            self._finish(self.sampling.pop(output.id), output.finish)
        elif is_full or time.monotonic() - stream.sent_at > MAX_CHUNK_AGE_S:
            self._send_chunk(stream)

    def _finish(self, stream: Stream, reason: str) -> None:
        stream.trajectory.finish = reason
        self._send_chunk(stream)
        text = self.tokenizer.decode(stream.trajectory.tokens.tolist(), skip_special_tokens=True)
        self.scoring.append((stream, self.rewards.submit(text, stream.task.prompt.reference)))

    def _send_chunk(self, stream: Stream) -> None:
        trajectory, start = stream.trajectory, stream.sent
        tokens, logprobs = trajectory.since(start)
        version = trajectory.versions[-1] if tokens else self.version
        self.queue.send(
            m.Chunk(stream.task.lease, start, version, tokens, logprobs, trajectory.finish)
        )
        stream.sent, stream.sent_at = len(trajectory.tokens), time.monotonic()

    def _send_scores(self) -> None:
        pending, self.scoring = self.scoring, []
        for stream, future in pending:
            if future.done():
                score = future.result()
                self.queue.send(m.Scored(stream.task.lease, stream.sent, score.reward, score.error))
            else:
                self.scoring.append((stream, future))
        if pending:
            self.pulse.advance()  # a slow reward is no stall: it has its own deadline

    def _activity(self) -> str:
        if self.sampling:
            return f"waiting for its engine to sample {len(self.sampling)} responses"
        if self.scoring:
            return f"waiting for the reward of {len(self.scoring)} responses"
        if self.weights.is_fetching:
            return "waiting for the learner to send weights"
        return "waiting for the queue to send work or a new version"
