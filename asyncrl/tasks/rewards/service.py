"""A `Service` limits the requests in flight to one URL, and repeats those that fail."""

import asyncio
import random
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from asyncrl.config.reward import RewardSettings
from asyncrl.tasks.rewards.comparisons import Matchup
from asyncrl.tasks.rewards.endpoint import Endpoint, RequestFailed, Unavailable
from asyncrl.tasks.rewards.oracles import RemoteOracle
from asyncrl.tasks.rewards.outages import Outages
from asyncrl.tasks.rewards.response import Response, Score, valid_text
from asyncrl.tasks.rewards.results import as_score, check_placed
from asyncrl.tasks.workers.calls import MAX_ERROR_CHARACTERS, CallResult

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 10.0
# A failed request keeps its slot for this much of its pause, which bounds the rate of requests
# however many calls wait, and yet lets others pass a request that always fails.
PAUSE_IN_SLOT_S = 1.0


@dataclass(eq=False)
class ScoringCall:
    """A call is the scoring of one response by all terms, or the comparisons within one group."""

    work: Callable[["ScoringCall"], Awaitable[Any]]  # gives the call's value
    group: Hashable
    future: Future[CallResult] = field(default_factory=Future)
    asked_at: float = field(default_factory=time.monotonic)
    retries: int = 0


class CallFailed(Exception):
    """A term has failed for good. The argument is the text for the user."""


class Service:
    """A service has slots for requests, of which no group holds more than half."""

    def __init__(self, endpoint: Endpoint, outages: Outages, settings: RewardSettings) -> None:
        self._endpoint, self._outages, self._settings = endpoint, outages, settings
        self._slots = asyncio.Semaphore(settings.request_limit())
        self._shares = weakref.WeakValueDictionary[Hashable, asyncio.Semaphore]()  # by group

    async def ask(
        self, oracle: RemoteOracle, judged: Response | Matchup, call: ScoringCall
    ) -> Score:
        """Return the oracle's score of a response or a matchup, or raise `CallFailed`."""
        half = asyncio.Semaphore(max(1, self._settings.request_limit() // 2))
        share = self._shares.setdefault(call.group, half)
        retries_left, spent_s, back_off_s = self._settings.retries, 0.0, FIRST_PAUSE_S
        while True:
            async with share, self._slots:
                began = time.monotonic()
                await self._respect_retry_after()
                outcome = await self._attempt(oracle, judged)
                if isinstance(outcome, Score):
                    return outcome
                now, patience_s = time.monotonic(), 0.0
                spent_s += now - began
                if isinstance(outcome, Unavailable):
                    patience_s = self._outages.patience_s(
                        outcome, call.group, call.asked_at, spent_s, now
                    )
                if patience_s > 0:
                    pause_s = min(back_off_s * random.uniform(0.5, 1), patience_s)
                    in_slot_s = min(pause_s, PAUSE_IN_SLOT_S)
                    back_off_s = min(2 * back_off_s, LONGEST_PAUSE_S)
                    await asyncio.sleep(in_slot_s)
                elif retries_left:
                    used = self._settings.retries - retries_left
                    pause_s, in_slot_s = FIRST_PAUSE_S * 2 ** min(used, 7), 0.0
                    retries_left -= 1
                else:
                    raise CallFailed(self._explain(outcome))
            await asyncio.sleep(pause_s - in_slot_s)
            spent_s += pause_s
            call.retries += 1

    async def _respect_retry_after(self) -> None:
        while (left_s := self._outages.quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(left_s + random.uniform(0, min(left_s / 4, 1)))

    async def _attempt(self, oracle: RemoteOracle, judged: Response | Matchup) -> Score | Exception:
        try:
            body = oracle.write(judged)
        except Exception as error:  # the user's template, or a row that cannot be encoded
            return error
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                reply = await self._endpoint.post(body, oracle.headers)
        except TimeoutError:
            limit = f"reward.timeout_s={self._settings.timeout_s:g}"
            return RequestFailed(f"{self._endpoint.name} gave no result within {limit}.")
        except RequestFailed as failure:
            if failure.shows_life:
                self._outages.showed_life()
            return failure
        self._outages.succeeded(time.monotonic())
        try:
            score = as_score(oracle.read(reply, judged), "The service")
            return (
                score if isinstance(judged, Matchup) else check_placed(score, judged, "The service")
            )
        except Exception as error:
            return error

    def _explain(self, error: Exception) -> str:
        text = str(error)
        if isinstance(error, Unavailable):
            text += f" {self._outages.why_not_waited_for()}"
        elif not isinstance(error, RequestFailed):
            text = f"Asking {self._endpoint.name} raised {type(error).__name__}: {text}"
        return valid_text(self._endpoint.without_secrets(text))[:MAX_ERROR_CHARACTERS]
