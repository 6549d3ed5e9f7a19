"""What the roles measure for `timeline.jsonl`, in the units that the planner's costs are in."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asyncrl.wire.messages import Span

LONGEST_SPAN_S = 30.0
RECORDED_REPLICAS = 4  # a whole fleet's spans would make a large file, and say little more


@contextmanager
def timed(send: Callable[[Span], None], activity: str, **counts: float) -> Iterator[None]:
    """Send a `Span` that says how long the block took."""
    began = time.monotonic()
    yield
    send(Span(activity, time.monotonic() - began, counts))


class SamplingWatch:
    """Cuts a replica's sampling into spans of about one batch size each, for costs to be fitted."""

    def __init__(self, send: Callable[[Span], None]) -> None:
        self._send = send
        self._began: float | None = None
        self._counts: dict[str, float] = defaultdict(float)
        self._largest_batch = 0

    def before_poll(self, running: int, prefill_tokens: int) -> None:
        if self._began is not None:
            is_long = time.monotonic() - self._began > LONGEST_SPAN_S
            if is_long or running <= self._largest_batch // 2:
                self.close()
        if running:
            self._began = self._began or time.monotonic()
            self._largest_batch = max(self._largest_batch, running)
            self._counts["prefill_tokens"] += prefill_tokens

    def count_tokens(self, tokens: int, context: int, running: int) -> None:
        self._counts["decode_steps"] += tokens / running
        self._counts["tokens"] += tokens
        self._counts["context_tokens"] += tokens * context

    def count_score(self, seconds: float) -> None:
        self._counts["scores"] += 1
        self._counts["scoring_s"] += seconds

    def close(self) -> None:
        if self._began is not None:
            self._send(Span("sampling", time.monotonic() - self._began, dict(self._counts)))
            self._began, self._largest_batch = None, 0
            self._counts.clear()
