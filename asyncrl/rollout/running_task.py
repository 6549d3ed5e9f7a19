"""One task on its way through a rollouter, and the chunks that tell the queue about it."""

import time
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from asyncrl.rollout.engines.interface import Output
from asyncrl.rollout.outbox import Outbox
from asyncrl.tasks.envs.episodes import TurnWanted
from asyncrl.trajectory import Ints, Trajectory
from asyncrl.wire import messages as m

MAX_CHUNK_AGE_S = 2.0  # so that the queue hears of slow responses too
ROUTES_PART_BYTES = 2**22


@dataclass
class RunningTask:
    task: m.Task
    outbox: Outbox
    sent: int  # tokens that the queue has
    sent_at: float = field(default_factory=time.monotonic)
    turn: TurnWanted | None = None  # in an episode: the latest
    turn_start: int = 0

    @property
    def trajectory(self) -> Trajectory:
        return self.task.so_far

    @property
    def context(self) -> list[int]:
        return [*self.trajectory.prompt_in(self.task.prompt), *self.trajectory.tokens]

    def begin_turn(self, turn: TurnWanted) -> None:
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
        """The output up to the token that completes one, if any does."""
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
                return Output(output.id, *kept, output.version, "stop")
        return None

    def add(self, output: Output, chunk_tokens: int) -> None:
        trajectory = self.trajectory
        if len(trajectory.tokens) > self.sent and trajectory.versions[-1] != output.version:
            self.send(output.version)  # a chunk holds one version
        trajectory.extend(output.tokens, output.logprobs, output.version)
        if output.routes:
            trajectory.streams["routes"] = output.routes
        is_full = len(trajectory.tokens) - self.sent >= chunk_tokens
        is_old = time.monotonic() - self.sent_at > MAX_CHUNK_AGE_S
        if output.finish is None and (is_full or is_old):
            self.send(output.version)

    def send_routes(self) -> None:
        routes = self.trajectory.streams.get("routes", b"")
        for start in range(0, len(routes), ROUTES_PART_BYTES):
            part = routes[start : start + ROUTES_PART_BYTES]
            self.outbox.send(m.StreamPart(self.task.lease, "routes", start, part))

    def send(self, serving: int, observed: bool = False) -> None:
        """Send what the queue lacks. `serving` is the version of a chunk without tokens."""
        trajectory = self.trajectory
        tokens, logprobs = trajectory.bytes_since(self.sent)
        version = trajectory.versions[-1] if tokens else serving
        ending = (trajectory.finish, observed, trajectory.turns, trajectory.env_reward)
        chunk = m.Chunk(self.task.lease, self.sent, version, tokens, logprobs, *ending)
        self.outbox.add_chunk(chunk)
        self.sent, self.sent_at = len(trajectory.tokens), time.monotonic()


def tokens_to_prefill(running_tasks: list[RunningTask]) -> int:
    """A prompt counts once, however many of them have it."""
    prompts = {
        (x.task.prompt.source, x.task.prompt.row): x.task.prompt.tokens for x in running_tasks
    }
    return sum(map(len, prompts.values())) + sum(len(x.trajectory.tokens) for x in running_tasks)
