"""This module follows one task through a rollouter, and tells the queue how far it has come."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from asyncrl.rollout.engines.interface import Output
from asyncrl.rollout.outbox import Outbox
from asyncrl.tasks.envs.episodes import TurnWanted
from asyncrl.trajectory import Ints, Trajectory
from asyncrl.wire import messages as m

MAX_CHUNK_AGE_S = 2.0  # a chunk is sent at this age, so the queue hears of slow responses too
STREAM_PART_BYTES = 2**22
# An engine gathers this many tokens before it reports them. More would save little CPU time, and
# would blur the timeline. What it samples after a stop string is wasted, so then it gathers fewer.
REPORT_EVERY = 64
REPORT_EVERY_WITH_STOP_STRINGS = 8


@dataclass
class RunningTask:
    """A running task holds a trajectory as it grows, and knows what the queue lacks of it."""

    task: m.Task
    outbox: Outbox
    sent: int  # the number of tokens that the queue has been sent
    read_row: Callable[[], dict[str, Any]]  # returns what the reward needs of the row
    sent_at: float = field(default_factory=time.monotonic)
    turn: TurnWanted | None = None  # an episode's latest turn
    turn_start: int = 0
    is_past_stop_string: bool = False  # the turn has ended, and only its streams are still to come
    unsent_streams: set[str] = field(default_factory=set)
    # What the engine has reported. The values that a lost replica left behind may be incomplete.
    engine_streams: dict[str, bytearray] = field(default_factory=dict)
    left_engine_at: float = field(default_factory=time.monotonic)
    outside_s: float = 0.0  # the time spent in tools and in the reward

    def count_time_outside(self) -> None:
        """Call this as the task goes back to the engine, and as it ends."""
        self.outside_s += time.monotonic() - self.left_engine_at

    @property
    def trajectory(self) -> Trajectory:
        return self.task.so_far

    @property
    def context(self) -> list[int]:
        """The engine continues from these tokens: the prompt, and the response so far."""
        return [*self.trajectory.prompt_in(self.task.prompt), *self.trajectory.tokens]

    def bytes_from_engine(self, stream: str) -> int:
        return len(self.engine_streams.get(stream, b""))

    def report_interval(self, chunk_tokens: int) -> int:
        """Return how many tokens the engine may gather, such that its reports fill a chunk."""
        has_stops = self.turn is not None and self.turn.order.stop
        most = REPORT_EVERY_WITH_STOP_STRINGS if has_stops else REPORT_EVERY
        return math.ceil(chunk_tokens / math.ceil(chunk_tokens / most))

    def begin_turn(self, turn: TurnWanted) -> None:
        """Add a turn's observation. A first turn voids all tokens and streams from before it."""
        added = Ints(turn.order.added)
        if self.turn is None:
            own_prompt = None if added == self.task.prompt.tokens else added
            self.task.so_far, self.sent = Trajectory(prompt=own_prompt), 0
            self.outbox.send(m.Begin(self.task.lease, own_prompt))
        elif added:
            version = self.trajectory.versions[-1]
            self.trajectory.extend(added, [0.0] * len(added), version, observed=True)
            self.send(version, observed=True)
        self.turn, self.turn_start = turn, len(self.trajectory.tokens)

    def cut_at_stop_string(self, output: Output, tokenizer: Tokenizer) -> Output | None:
        """Return the output up to the token that completes a stop string, if any token does."""
        stops = self.turn.order.stop if self.turn else []
        if not stops:
            return None
        window = max(len(stop.encode()) for stop in stops) + 1  # a token has at least one byte
        tokens = self.trajectory.tokens
        tail = list(tokens[max(self.turn_start, len(tokens) - window) :])
        for count, token in enumerate(output.tokens, start=1):
            tail = [*tail[-window:], token]
            text = tokenizer.decode(tail, skip_special_tokens=False)
            if any(stop in text for stop in stops):
                kept = output.tokens[:count], output.logprobs[:count]
                return Output(output.id, *kept, output.version, "stop", output.streams)
        return None

    def add(self, output: Output, chunk_tokens: int) -> None:
        """Take an engine's output, and send a chunk if one is full or has waited long."""
        trajectory = self.trajectory
        has_unsent = len(trajectory.tokens) > self.sent
        if has_unsent and output.tokens and trajectory.versions[-1] != output.version:
            self.send(output.version)  # a chunk holds one version
        trajectory.extend(output.tokens, output.logprobs, output.version)
        for name, content in output.streams.items():
            self.engine_streams.setdefault(name, bytearray()).extend(content)
        is_full = len(trajectory.tokens) - self.sent >= chunk_tokens
        is_old = time.monotonic() - self.sent_at > MAX_CHUNK_AGE_S
        if output.finish is None and output.tokens and (is_full or is_old):
            self.send(output.version)

    def set_stream(self, name: str, content: bytes) -> None:
        """Replace all of a stream's values, including any that a lost replica left behind."""
        self.trajectory.streams[name] = content
        self.unsent_streams.add(name)

    def adopt_engine_streams(self) -> None:
        """Move what the engine has reported into the trajectory, which has ended."""
        while self.engine_streams:
            name, content = self.engine_streams.popitem()
            self.set_stream(name, bytes(content))

    def send_streams(self) -> None:
        """Send the streams that were set here. The queue has the others already."""
        for name in sorted(self.unsent_streams):
            content = self.trajectory.streams[name]
            for start in range(0, len(content), STREAM_PART_BYTES):
                part = content[start : start + STREAM_PART_BYTES]
                self.outbox.send(m.StreamPart(self.task.lease, name, start, part))
        self.unsent_streams.clear()

    def send(self, serving: int, observed: bool = False) -> None:
        """Send what the queue lacks. `serving` is the version of a chunk without tokens."""
        trajectory = self.trajectory
        tokens, logprobs = trajectory.bytes_since(self.sent)
        version = trajectory.versions[-1] if tokens else serving
        progress = (trajectory.finish, observed, trajectory.turns, trajectory.env_reward)
        chunk = m.Chunk(self.task.lease, self.sent, version, tokens, logprobs, *progress)
        self.outbox.add_chunk(chunk)
        self.sent, self.sent_at = len(trajectory.tokens), time.monotonic()


def tokens_to_prefill(running_tasks: list[RunningTask]) -> int:
    """Count the tasks' tokens. A prompt counts once, however many of them have it."""
    prompts = {
        (x.task.prompt.source, x.task.prompt.row): x.task.prompt.tokens for x in running_tasks
    }
    return sum(map(len, prompts.values())) + sum(len(x.trajectory.tokens) for x in running_tasks)
