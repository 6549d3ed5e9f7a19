"""A reward with remote terms is scored from one event loop, on a thread of its own."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine, Hashable, Iterable
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import xxhash

from asyncrl.config.reward import RewardSettings, Term
from asyncrl.errors import RunError
from asyncrl.tasks.rewards import comparisons
from asyncrl.tasks.rewards.comparisons import Matchup, TextPair
from asyncrl.tasks.rewards.endpoint import Endpoint, open_session
from asyncrl.tasks.rewards.oracles import RemoteOracle
from asyncrl.tasks.rewards.outages import Outages
from asyncrl.tasks.rewards.response import Response, Score
from asyncrl.tasks.rewards.service import CallFailed, ScoringCall, Service
from asyncrl.tasks.rewards.terms import is_remote, name_of, weighted_sum
from asyncrl.tasks.workers.pool import Pool
from asyncrl.tasks.workers.process import CallResult

CLOSE_S = 5  # a look-up of a host's name cannot be cancelled


class RemoteScorer:
    """This scorer asks services for the remote terms, and `pool` for a list of the others' scores.

    `oracles` has one entry for each remote term, in their order. A pool among them runs the user's
    own judge.
    """

    def __init__(
        self,
        settings: RewardSettings,
        oracles: list[RemoteOracle | Pool],
        pool: Pool | None,
        notes: Path | None,
        say: Callable[[str], None],
    ) -> None:
        self._settings, self._pool = settings, pool
        self._oracles = list(zip(filter(is_remote, settings.terms()), oracles, strict=True))
        self._services: dict[str, Service] = {}  # by URL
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
        work = functools.partial(self._score, response)
        return self._start(ScoringCall(work, object() if group is None else group))

    def compare(self, terms: list[Term], responses: list[Response]) -> Future[CallResult]:
        """Start to compare a prompt's responses. The result has their scores by the term's name."""
        work = functools.partial(self._compare_in_group, terms, responses)
        return self._start(ScoringCall(work, object()))

    def _start(self, call: ScoringCall) -> Future[CallResult]:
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
        for each in (self._pool, *(oracle for _, oracle in self._oracles)):
            if isinstance(each, Pool):
                each.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(self._serve())
            except BaseException as error:
                self._break(error)

    async def _serve(self) -> None:
        async with open_session(self._settings.timeout_s) as session, asyncio.TaskGroup() as tasks:
            remote = [oracle for _, oracle in self._oracles if isinstance(oracle, RemoteOracle)]
            keys = [oracle.key for oracle in remote if oracle.key]
            for url in {oracle.url for oracle in remote}:
                self._services[url] = self._service_at(url, keys, session)
            while call := await self._inbox.get():
                if not call.future.done():
                    task = tasks.create_task(self._settle(call))
                    call.future.add_done_callback(functools.partial(self._cancel, task))

    def _service_at(self, url: str, keys: list[str], session: aiohttp.ClientSession) -> Service:
        endpoint = Endpoint(url, keys, session)
        note = self._notes and self._notes / f"answered-{xxhash.xxh3_64_hexdigest(url.encode())}"
        outages = Outages(endpoint.name, self._settings.outage_s, note, self._say)
        return Service(endpoint, outages, self._settings)

    async def _settle(self, call: ScoringCall) -> None:
        try:
            _give(call, await call.work(call), None)
        except CallFailed as failure:
            with self._lock:
                group = list(self._open_calls.get(call.group, ()))
            for each in group:
                _give(each, None, str(failure))
        except BaseException as error:
            if not (call.future.done() and isinstance(error, asyncio.CancelledError)):
                self._break(error)

    async def _score(self, response: Response, call: ScoringCall) -> Score:
        work = [self._score_term(term, oracle, response, call) for term, oracle in self._oracles]
        *asked, worked = await _together([*work, self._score_locally(response, call)])
        remote, local, terms = iter(asked), iter(worked), self._settings.terms()
        return weighted_sum(terms, [next(remote if is_remote(term) else local) for term in terms])

    async def _score_locally(self, response: Response, call: ScoringCall) -> list[Score]:
        return [] if self._pool is None else await _in_worker(self._pool, response, call)

    async def _score_term(
        self, term: Term, oracle: RemoteOracle | Pool, response: Response, call: ScoringCall
    ) -> Score:
        """A response that has not been compared within its group is compared with the reference.

        Training and evaluation can thus share one scorer, and its limit on requests.
        """
        if term.fn != "compare":
            return await self._ask(oracle, response, call)
        if name_of(term) in response.group_scores:
            return response.group_scores[name_of(term)]
        try:
            pair = response.text, comparisons.reference_text(response.answer)
        except ValueError as error:
            raise CallFailed(str(error)) from None
        verdicts = await self._judge(oracle, [pair], response, call)
        score = comparisons.shares_of_wins([pair], verdicts)[response.text]
        assert score.reward is not None
        return replace(score, parts=score.parts | {comparisons.WIN_RATE: score.reward})

    async def _compare_in_group(
        self, terms: list[Term], responses: list[Response], call: ScoringCall
    ) -> dict[str, list[Score]]:
        if len(responses) < 2:
            raise CallFailed(
                "compare has no other response to this prompt. To compare with the row's answer, "
                "set reward.args.against=reference."
            )
        texts = [response.text for response in responses]
        oracles = {name_of(term): oracle for term, oracle in self._oracles}

        async def scores_by(term: Term) -> list[Score]:
            opponents: Any = term.args.get("opponents") or comparisons.USUAL_OPPONENTS
            pairs = comparisons.pairs_in_group(texts, opponents)
            verdicts = await self._judge(oracles[name_of(term)], pairs, responses[0], call)
            return comparisons.scores_in_group(texts, pairs, verdicts)

        return dict(zip(map(name_of, terms), await _together(map(scores_by, terms)), strict=True))

    async def _judge(
        self,
        oracle: RemoteOracle | Pool,
        pairs: list[TextPair],
        response: Response,
        call: ScoringCall,
    ) -> dict[TextPair, float]:
        matchups = comparisons.matchups_for(pairs, response)
        scores = await _together(self._ask(oracle, matchup, call) for matchup in matchups)
        return {(x.first, x.second): y.reward for x, y in zip(matchups, scores, strict=True)}

    async def _ask(
        self, oracle: RemoteOracle | Pool, judged: Response | Matchup, call: ScoringCall
    ) -> Score:
        if isinstance(oracle, Pool):
            return await _in_worker(oracle, judged, call)
        return await self._services[oracle.url].ask(oracle, judged, call)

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


async def _in_worker(pool: Pool, job: Response | Matchup, call: ScoringCall) -> Any:
    outcome = await asyncio.wrap_future(pool.submit(job, call.group))
    call.retries += outcome.retries
    if outcome.error is not None:
        raise CallFailed(outcome.error)
    return outcome.value


async def _together(work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Return all results in their order. The first failure cancels the rest of the work."""
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _give(call: ScoringCall, value: Any, error: str | None) -> None:
    with contextlib.suppress(InvalidStateError):  # the caller may cancel at any moment
        call.future.set_result(CallResult(value, error, call.retries))
