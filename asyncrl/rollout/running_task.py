"""This module follows one task through a rollouter, and tells the queue how far it has come."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer

from asyncrl.rollout.engines.interface import Output
from asyncrl.rollout.outbox import Outbox
from asyncrl.tasks.envs.episodes import Ended, TurnWanted
from asyncrl.trajectory import Ints, Trajectory
from asyncrl.wire import messages as m

MAX_CHUNK_AGE_S = 2.0  # a chunk is sent at this age, so the queue hears of slow responses too
STREAM_PART_BYTES = 2**22
CHAT_PART_CHARACTERS = 2**20
# An engine gathers this many tokens before it reports them. More would save little CPU time, and
# would blur the timeline. What it samples after a stop string is wasted, so then it gathers fewer.
REPORT_EVERY = 64
REPORT_EVERY_WITH_STOP_STRINGS = 8


@dataclass
class TimeOutside:
    """This clock adds up the time in which a task waits for tools or for its reward."""

    requests: int = 0  # The engine has this many of the task's requests.
    since: float = field(default_factory=time.monotonic)
    earlier_s: float = 0.0

    @property
    def seconds(self) -> float:
        return self.earlier_s + (0.0 if self.requests else time.monotonic() - self.since)

    def count_requests(self, change: int) -> None:
        self.earlier_s, self.since = self.seconds, time.monotonic()
        self.requests += change


@dataclass
class RunningTask:
    """A running task holds a trajectory as it grows, and knows what the queue lacks of it.

    Each further sequence of an episode is a running task too, under the same lease.
    """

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
    outside: TimeOutside = field(default_factory=TimeOutside)  # An episode's sequences share it.
    sequence: int = 0
    further: list["RunningTask"] = field(default_factory=list)

    @property
    def trajectory(self) -> Trajectory:
        return self.task.so_far

    @property
    def context(self) -> list[int]:
        """The engine continues from these tokens: the prompt, and the response so far."""
        return [*self.trajectory.prompt_in(self.task.prompt), *self.trajectory.tokens]

    @property
    def seed(self) -> int | None:
        """Each sequence has a seed of its own, or a retry would repeat the reply before it."""
        seed = self.task.sampling.seed
        return hash((seed, self.sequence)) % 2**63 if seed is not None and self.sequence else seed

    def bytes_from_engine(self, stream: str) -> int:
        return len(self.engine_streams.get(stream, b""))

    def report_interval(self, chunk_tokens: int) -> int:
        """Return how many tokens the engine may gather, such that its reports fill a chunk."""
        has_stops = self.turn is not None and self.turn.order.stop
        most = REPORT_EVERY_WITH_STOP_STRINGS if has_stops else REPORT_EVERY
        return math.ceil(chunk_tokens / math.ceil(chunk_tokens / most))

    def begin_turn(self, turn: TurnWanted) -> "RunningTask":
        """Add what comes before a turn to the turn's sequence, and return that sequence.

        An episode's first turn voids all tokens and streams from before it.
        """
        added, number = Ints(turn.order.added), turn.order.sequence
        prompt = None if added == self.task.prompt.tokens else added
        if self.turn is None:
            self.task.so_far, self.sent = Trajectory(prompt=prompt), 0
            self.outbox.send(m.Begin(self.task.lease, prompt))
        elif number > len(self.further):
            self._branch(prompt)
        running = [self, *self.further][number]
        if running.turn is not None and added:
            version = running.trajectory.versions[-1]
            running.trajectory.extend(added, [0.0] * len(added), version, observed=True)
            running.send(version, observed=True)
        running.turn, running.turn_start = turn, len(running.trajectory.tokens)
        return running

    def _branch(self, prompt: Ints | None) -> None:
        branch = m.Branch(self.task.lease, prompt)
        branch.add_to(self.trajectory)
        self.outbox.send(branch)
        task = replace(self.task, so_far=self.trajectory.further[-1])
        running = RunningTask(task, self.outbox, 0, self.read_row, outside=self.outside)
        running.sequence = len(self.trajectory.further)
        self.further.append(running)

    def record_end(self, ended: Ended, keeps_turn_rewards: bool) -> None:
        """Note how an episode went, and tell the queue what its last chunk has no room for."""
        self.trajectory.turns, self.trajectory.env_reward = ended.turns, ended.reward
        turns = ended.turn_ends, ended.turn_rewards if keeps_turn_rewards else []
        for start in range(0, len(ended.chat), CHAT_PART_CHARACTERS):
            part = ended.chat[start : start + CHAT_PART_CHARACTERS]
            summary = m.EpisodeSummary(
                self.task.lease, ended.last_sequence, ended.figures, part, *turns
            )
            summary.add_to(self.trajectory)
            self.outbox.send(summary)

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
            for start, part in stream_parts(self.trajectory.streams[name]):
                self.outbox.send(m.StreamPart(self.task.lease, name, start, part, self.sequence))
        self.unsent_streams.clear()

    def send(self, serving: int, observed: bool = False) -> None:
        """Send what the queue lacks. `serving` is the version of a chunk without tokens."""
        trajectory = self.trajectory
        tokens, logprobs = trajectory.bytes_since(self.sent)
        version = trajectory.versions[-1] if tokens else serving
        progress = (trajectory.finish, observed, trajectory.turns, trajectory.env_reward)
        chunk = m.Chunk(
            self.task.lease, self.sent, version, tokens, logprobs, *progress, self.sequence
        )
        self.outbox.add_chunk(chunk)
        self.sent, self.sent_at = len(trajectory.tokens), time.monotonic()


def stream_parts(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Cut a stream into parts that fit a message, with their offsets. An empty one has one part."""
    for start in range(0, len(content) or 1, STREAM_PART_BYTES):
        yield start, content[start : start + STREAM_PART_BYTES]


def tokens_to_prefill(running_tasks: list[RunningTask]) -> int:
    """Count the tasks' tokens. A prompt counts once, however many of them have it."""
    prompts = {
        (x.task.prompt.source, x.task.prompt.row): x.task.prompt.tokens for x in running_tasks
    }
    return sum(map(len, prompts.values())) + sum(len(x.trajectory.tokens) for x in running_tasks)
