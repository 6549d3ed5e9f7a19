"""A simulated replica. All running responses advance together, so one clock counts for all."""

import heapq
import math
from dataclasses import dataclass, field

from asyncrl.commands.plan.costs import Costs
from asyncrl.queue.scheduler import Lease

HEADROOM = 0.9  # responses start only below this fraction of the cache, and are evicted down to it


@dataclass(slots=True)
class SimulatedResponse:
    lease: Lease
    deadline: int
    prompt: int
    length: int
    done: float = 0.0  # the tokens sampled as of `since`
    since: float = 0.0  # a time on the engine's clock
    first_load: int = 0  # the load of weights under which the response started
    tokens: list[tuple[int, float]] = field(default_factory=list)  # versions, and how many of each


class SimulatedEngine:
    def __init__(self, costs: Costs) -> None:
        self.busy_s = 0.0
        self.running: dict[int, SimulatedResponse] = {}  # by lease
        self._costs = costs
        self._capacity = costs.cache_tokens or math.inf
        self._now = 0.0
        self._pause_s = 0.0  # the time left in loading and prefill, before decoding goes on
        self._clock = 0.0  # decode steps so far
        self._context = 0.0  # tokens in the cache, with those that stand for fixed states
        self._loads = [(0.0, 0)]  # the clock, and the version from then on
        self._ends: list[tuple[float, int]] = []  # a heap of clock and lease
        self._waiting: list[tuple[int, int, SimulatedResponse]] = []  # a heap, by deadline
        self._last_group = -1

    def advance(self, now: float) -> None:
        """Advance the clock. Call this before any other method, and never beyond `next_event`."""
        elapsed, self._now = now - self._now, now
        paused = min(elapsed, self._pause_s)
        self._pause_s -= paused
        if self.running:
            self.busy_s += elapsed
            step_s, growth = self._pace()
            seconds = elapsed - paused
            steps = 2 * seconds / (step_s + math.sqrt(step_s * step_s + 2 * growth * seconds))
            self._clock += steps
            self._context += steps * len(self.running)

    def next_event(self) -> float | None:
        """Return the time at which a response ends or the cache is full."""
        if not self.running:
            return None
        steps = self._ends[0][0] - self._clock
        if len(self.running) > 1:
            steps = min(steps, (self._capacity - self._context) / len(self.running))
        steps = max(steps, 0.0)
        step_s, growth = self._pace()
        return self._now + self._pause_s + steps * (step_s + growth * steps / 2)

    def take_finished(self) -> list[SimulatedResponse]:
        finished, soon = [], self._clock + 1e-3  # beyond any rounding error
        while self._ends and self._ends[0][0] <= soon:
            finished.append(self._stop(self.running[heapq.heappop(self._ends)[1]]))
        if self._context >= self._capacity - 1:
            self._make_room()
        self._start_waiting()
        return finished

    def submit(self, response: SimulatedResponse) -> None:
        heapq.heappush(self._waiting, (response.deadline, response.lease.id, response))
        self._start_waiting()

    def cancel(self, response: SimulatedResponse) -> None:
        if response.lease.id in self.running:
            self._stop(response)
            self._forget_stopped()
        else:
            self._waiting = [entry for entry in self._waiting if entry[2] is not response]
            heapq.heapify(self._waiting)
        self._start_waiting()

    def load(self, version: int, keeps_cache: bool) -> None:
        self._loads.append((self._clock, version))
        if keeps_cache:
            self._pause_s += self._costs.load_s
            return
        prompts = {each.lease.group: each.prompt for each in self.running.values()}
        repeated = sum(each.prompt for each in self.running.values()) - sum(prompts.values())
        tokens = self._context - repeated - self._costs.state_tokens * len(self.running)
        self._pause_s = self._costs.load_s + self._costs.prefill_token_s * tokens

    def _pace(self) -> tuple[float, float]:
        """Return the next decode step's seconds, and how much longer each later one is."""
        costs, count = self._costs, len(self.running)
        step_s = costs.decode_step_s + costs.decode_token_s * count
        return step_s + costs.context_token_s * self._context, costs.context_token_s * count

    def _start_waiting(self) -> None:
        while self._waiting:
            response = self._waiting[0][2]
            size = response.prompt + response.done
            in_cache = size + self._costs.state_tokens
            if self.running and self._context + in_cache > HEADROOM * self._capacity:
                return
            heapq.heappop(self._waiting)
            has_prompt, self._last_group = (
                response.lease.group == self._last_group,
                response.lease.group,
            )
            self._pause_s += self._costs.prefill_token_s * (response.done if has_prompt else size)
            self._context += in_cache
            response.since, response.first_load = self._clock, len(self._loads) - 1
            self.running[response.lease.id] = response
            end = self._clock + response.length - response.done
            heapq.heappush(self._ends, (end, response.lease.id))

    def _stop(self, response: SimulatedResponse) -> SimulatedResponse:
        until = self._clock
        for start, version in reversed(self._loads[response.first_load :]):
            start = max(start, response.since)
            if until > start:
                response.tokens.append((version, until - start))
            until = start
        response.done += self._clock - response.since
        del self.running[response.lease.id]
        in_cache = response.prompt + response.done + self._costs.state_tokens
        self._context = self._context - in_cache if self.running else 0.0
        return response

    def _make_room(self) -> None:
        """Evict the responses with the latest deadlines, which wait again and lose their cache."""
        in_order = sorted(self.running.values(), key=lambda each: (each.deadline, each.lease.id))
        while self._context > HEADROOM * self._capacity and len(in_order) > 1:
            response = self._stop(in_order.pop())
            heapq.heappush(self._waiting, (response.deadline, response.lease.id, response))
        self._forget_stopped()

    def _forget_stopped(self) -> None:
        self._ends = [entry for entry in self._ends if entry[1] in self.running]
        heapq.heapify(self._ends)
