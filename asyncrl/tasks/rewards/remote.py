"""A reward with remote terms is scored from one event loop, on a thread of its own."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

import aiohttp
import xxhash

from asyncrl.config.reward import RewardSettings
from asyncrl.errors import RunError
from asyncrl.tasks.rewards.endpoint import Endpoint, open_session
from asyncrl.tasks.rewards.oracles import RemoteOracle
from asyncrl.tasks.rewards.outages import Outages
from asyncrl.tasks.rewards.response import Response, Score
from asyncrl.tasks.rewards.service import CallFailed, ScoringCall, Service
from asyncrl.tasks.rewards.terms import is_remote, weighted_sum
from asyncrl.tasks.workers.pool import Pool
from asyncrl.tasks.workers.process import CallResult

CLOSE_S = 5  # a look-up of a host's name cannot be cancelled


class RemoteScorer:
    """This scorer asks services for the remote terms, and `pool` for a list of the others' scores.

    `oracles` has one entry for each remote term, in their order.
    """

    def __init__(
        self,
        settings: RewardSettings,
        oracles: list[RemoteOracle],
        pool: Pool | None,
        notes: Path | None,
        say: Callable[[str], None],
    ) -> None:
        self._settings, self._oracles, self._pool = settings, oracles, pool
        self._notes, self._say = notes, say
        self._loop = asyncio.new_event_loop()
        self._inbox: asyncio.Queue[ScoringCall | None] = asyncio.Queue()
        self._lock = threading.Lock()  # guards the two below
        self._open_calls: dict[Hashable, set[ScoringCall]] = {}  # by group
        self._end: BaseException | None = None  # what every further call gets
        self._thread = threading.Thread(target=self._run, name="rewards", daemon=True)
        self._thread.start()

    def submit(self, response: Response, group: Hashable = None) -> Future[CallResult]:
        """Start to score a response. When a call has failed for good, its group fails with it."""
        call = ScoringCall(response, object() if group is None else group)
        with self._lock:
            if self._end is not None:
                call.future.set_exception(self._end)
                return call.future
            self._open_calls.setdefault(call.group, set()).add(call)
        call.future.add_done_callback(lambda _: self._forget(call))
        self._in_loop(self._inbox.put_nowait, call)
        return call.future

    def close(self) -> None:
        for call in self._stop_taking_calls(RunError("The reward's scorer is closed.")):
            call.future.cancel()
        self._in_loop(self._inbox.put_nowait, None)
        self._thread.join(CLOSE_S)
        if self._pool:
            self._pool.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(self._serve())
            except BaseException as error:
                self._break(error)

    async def _serve(self) -> None:
        async with open_session(self._settings.timeout_s) as session, asyncio.TaskGroup() as tasks:
            urls = {oracle.url for oracle in self._oracles}
            services = {url: self._service_at(url, session) for url in urls}
            while call := await self._inbox.get():
                if not call.future.done():
                    task = tasks.create_task(self._settle(call, services))
                    call.future.add_done_callback(functools.partial(self._cancel, task))

    def _service_at(self, url: str, session: aiohttp.ClientSession) -> Service:
        endpoint = Endpoint(url, [each.key for each in self._oracles if each.key], session)
        note = self._notes and self._notes / f"answered-{xxhash.xxh3_64_hexdigest(url.encode())}"
        outages = Outages(endpoint.name, self._settings.outage_s, note, self._say)
        return Service(endpoint, outages, self._settings)

    async def _settle(self, call: ScoringCall, services: dict[str, Service]) -> None:
        try:
            _give(call, await self._score(call, services), None)
        except CallFailed as failure:
            with self._lock:
                group = list(self._open_calls.get(call.group, ()))
            for each in group:
                _give(each, None, str(failure))
        except BaseException as error:
            if not (call.future.done() and isinstance(error, asyncio.CancelledError)):
                self._break(error)

    async def _score(self, call: ScoringCall, services: dict[str, Service]) -> Score:
        asked = [asyncio.create_task(services[o.url].ask(o, call)) for o in self._oracles]
        worked = asyncio.create_task(self._score_locally(call))
        try:
            remote, local = map(iter, await asyncio.gather(asyncio.gather(*asked), worked))
        finally:
            for task in (*asked, worked):
                task.cancel()
        terms = self._settings.terms()
        return weighted_sum(terms, [next(remote if is_remote(term) else local) for term in terms])

    async def _score_locally(self, call: ScoringCall) -> list[Score]:
        if self._pool is None:
            return []
        outcome = await asyncio.wrap_future(self._pool.submit(call.response, call.group))
        call.retries += outcome.retries
        if outcome.error is not None:
            raise CallFailed(outcome.error)
        return outcome.value

    def _break(self, error: BaseException) -> None:
        """Give an error that is no reward's fault to every open call, and to every later one."""
        if not isinstance(error, Exception):  # SystemExit would end the caller without a word
            cause, error = error, RuntimeError(f"The reward's event loop ended with {error!r}.")
            error.__cause__ = cause
        for call in self._stop_taking_calls(error):
            with contextlib.suppress(InvalidStateError):
                call.future.set_exception(error)

    def _stop_taking_calls(self, reason: BaseException) -> list[ScoringCall]:
        """Refuse further calls, and list those that are open."""
        with self._lock:
            self._end = self._end or reason
            return [call for group in self._open_calls.values() for call in group]

    def _forget(self, call: ScoringCall) -> None:
        with self._lock:
            self._open_calls[call.group].remove(call)
            if not self._open_calls[call.group]:
                del self._open_calls[call.group]

    def _cancel(self, task: asyncio.Task[None], _: Future[CallResult]) -> None:
        self._in_loop(task.cancel)

    def _in_loop(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # a loop closes only after its calls are settled
            self._loop.call_soon_threadsafe(function, *arguments)


def _give(call: ScoringCall, score: Score | None, error: str | None) -> None:
    with contextlib.suppress(InvalidStateError):  # the caller may cancel at any moment
        call.future.set_result(CallResult(score, error, call.retries))
