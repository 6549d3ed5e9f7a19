"""This module says what a rollouter needs from an engine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from asyncrl.trajectory import Image
from asyncrl.weights.collective_receiver import PendingBroadcast


@dataclass
class Request:
    """The engine owns a request once it is submitted, and keeps it up to date."""

    id: int
    context: list[int]  # the prompt, and the response so far
    max_tokens: int  # the most tokens that are still to be sampled
    temperature: float  # 0 is greedy
    top_p: float = 1.0  # only for evaluation, where log-probabilities do not matter
    may_stop: bool = True  # whether a stop token may end the response before max_tokens
    seed: int | None = None  # with a token's position, it fixes that token's random number
    # The engine is to report these streams. Each name maps to the bytes that are known already.
    wanted_streams: dict[str, int] = field(default_factory=dict)
    deadline: int = 0  # among waiting requests, the earliest deadline starts first
    report_every: int = 1  # after the first token, the engine may gather so many before it reports
    images: tuple[Image, ...] = ()  # The context has their placeholder ids already.

    def extend(self, tokens: list[int]) -> None:
        """Add sampled tokens to the context, so that the request can be sent again."""
        self.context.extend(tokens)
        self.max_tokens -= len(tokens)


@dataclass(frozen=True)
class Output:
    """An output holds the next tokens of one request, all from one version."""

    id: int
    tokens: list[int]
    logprobs: list[float]  # under the distribution that they were drawn from
    version: int
    finish: str | None = None  # "stop" or "length" with a request's last tokens
    streams: dict[str, bytes] = field(default_factory=dict)  # the next bytes of each stream


class Engine(Protocol):
    """An engine starts without weights, so it can only ever serve what the learner published."""

    def load(self, weights: Path | PendingBroadcast, version: int) -> None:
        """Serve these weights from now on. Running requests go on, as `weights.cache` says."""

    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: int) -> None:
        """Stop sampling a request. A few more of its outputs may still come."""

    def wind_up(self, request_id: int) -> None:
        """End a request soon, with a last output that has its streams."""

    def poll(self) -> list[Output]:
        """Make a little progress, and return the new tokens."""

    def close(self) -> None: ...
