"""This engine samples from an SGLang server over HTTP.

To change weights we abort every request, load, and send each again with the tokens that it has. We
are the server's only client, so nothing can run on half-loaded weights. If the cache is kept, those
that have begun are paused in place instead.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import aiohttp

from asyncrl.algo.streams.routes import STREAM as ROUTES
from asyncrl.errors import RunError
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.interface import Output, Request
from asyncrl.rollout.engines.sglang.events import (
    BadEvent,
    StreamEvent,
    known_route_rows,
    read_events,
    take_event,
)
from asyncrl.rollout.engines.sglang.image_files import ImageFiles
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.rollout.engines.sglang.updater import Updater
from asyncrl.weights.collective_receiver import PendingBroadcast

POLL_S = 0.02


class SglangEngine:
    """The engine's event loop runs only inside these methods, so it needs no threads or locks."""

    def __init__(
        self,
        server: Server,
        model: ModelFacts,
        keeps_cache: bool = False,
        images: ImageFiles | None = None,
    ) -> None:
        self._server = server
        self._model = model
        self._images = images
        self._loop = asyncio.new_event_loop()
        self._version, self._loads = -1, 0
        self._waiting: list[Request] = []
        self._calls: set[asyncio.Task[None]] = set()  # HTTP requests that are under way
        self._ended_calls: list[asyncio.Task[None]] = []  # finished calls, which may have failed
        self._all_calls_ended = asyncio.Event()
        self._outputs: list[Output] = []
        self._keeps_cache = keeps_cache
        self._updater = Updater(self._update_step)
        self._interrupted: set[int] = set()  # requests that we aborted, and will send again
        self._received: dict[int, int] = {}  # each request's tokens since it was last sent
        self._rids: dict[int, str] = {}  # SGLang's name for each request that it has
        self._cancelled: set[int] = set()
        self._wound_up: set[int] = set()  # requests that we aborted in order to end them
        self._session = self._loop.run_until_complete(_open_session(server.url))
        try:
            self._run(self._wait_until_ready(), owes_answer=False)
        except BaseException:
            self.close()
            raise

    def load(self, weights: Path | PendingBroadcast, version: int) -> None:
        self._run(self._load(weights, version), owes_answer=True)

    def submit(self, request: Request) -> None:
        # An id outside the vocabulary would kill the server.
        if min(request.context) < 0 or max(request.context) >= self._model.architecture.vocab_size:
            raise RunError("A request has a token that is outside the model's vocabulary.")
        self._waiting.append(request)

    def cancel(self, request_id: int) -> None:
        self._waiting = [request for request in self._waiting if request.id != request_id]
        if request_id in self._rids:
            self._cancelled.add(request_id)
            self._start_call(self._control("/abort_request", {"rid": self._rids[request_id]}))
        elif self._images:
            self._images.release(request_id)

    def wind_up(self, request_id: int) -> None:
        if any(request.id == request_id for request in self._waiting):
            self.cancel(request_id)  # the abort that interrupted it has reported its streams
            self._outputs.append(Output(request_id, [], [], self._version, "stop"))
        elif request_id in self._rids:
            self._wound_up.add(request_id)
            self._start_call(self._control("/abort_request", {"rid": self._rids[request_id]}))

    def poll(self) -> list[Output]:
        waiting, self._waiting = self._waiting, []
        for request in waiting:
            self._start_call(self._generate(request))
        if self._calls or self._ended_calls:
            self._loop.run_until_complete(self._wait_for_calls(POLL_S))
        outputs, self._outputs = self._outputs, []
        if outputs:
            self._server.note_tokens()
        self._server.check(owes_answer=bool(self._calls) and not outputs)
        return outputs

    def close(self) -> None:
        self._server.stop()
        self._loop.run_until_complete(self._close_session())
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, None], owes_answer: bool) -> None:
        task = self._loop.create_task(work)
        while not task.done():
            self._loop.run_until_complete(asyncio.wait([task], timeout=0.1))
            self._server.check(owes_answer and not task.done())
        self._raise_failure(task)

    def _raise_failure(self, task: asyncio.Task[None]) -> None:
        try:
            task.result()
        except (aiohttp.ClientError, OSError) as error:
            raise self._server.error(f"broke off a request ({error!r})") from None

    def _start_call(self, call: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(call)
        task.add_done_callback(self._note_end)
        self._calls.add(task)
        self._all_calls_ended.clear()

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._calls.remove(task)
        self._ended_calls.append(task)
        if not self._calls:
            self._all_calls_ended.set()

    async def _wait_for_calls(self, timeout_s: float) -> None:
        # `asyncio.wait` would visit each of hundreds of calls at every poll.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._all_calls_ended.wait()
        while self._ended_calls:
            self._raise_failure(self._ended_calls.pop(0))

    async def _wait_until_ready(self) -> None:
        # Not /health: that samples a token. The driver's faults.start_s bounds this wait.
        while True:
            try:
                async with self._session.get("/ready") as response:
                    if response.ok:
                        return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.2)

    async def _load(self, weights: Path | PendingBroadcast, version: int) -> None:
        if self._keeps_cache:
            await self._take_back_unstarted()
            await self._control("/pause_generation", {"mode": "in_place"})
        else:
            await self._take_back_all()
        await self._updater.update(weights, version)
        self._version, self._loads = version, self._loads + 1
        if self._keeps_cache:
            await self._control("/continue_generation", {})

    async def _take_back_all(self) -> None:
        self._interrupted.update(self._rids)
        while self._calls:  # the aborts are repeated, because one can overtake its request
            await self._control("/abort_request", {"abort_all": True})
            await self._wait_for_calls(0.05)

    async def _take_back_unstarted(self) -> None:
        """Abort requests without tokens, which would start from the old version's cache."""
        self._interrupted.update(number for number in self._rids if not self._received[number])
        while self._interrupted:
            for rid in [self._rids[number] for number in self._interrupted]:
                await self._control("/abort_request", {"rid": rid})
            await self._wait_for_calls(POLL_S)

    async def _update_step(self, route: str, body: dict[str, Any]) -> None:
        await self._control(route, body)
        self._server.check(owes_answer=False)  # a long update is no silence

    async def _control(self, route: str, body: dict[str, Any]) -> None:
        headers = {"Authorization": f"Bearer {self._server.admin_key}"}
        async with self._session.post(route, json=body, headers=headers) as response:
            text = await response.text()
            if not response.ok:
                raise self._server.error(f"answered {route} with {response.status}: {text}")

    async def _generate(self, request: Request) -> None:
        headers = {"Authorization": f"Bearer {self._server.api_key}"}
        body = self._generate_body(request)
        self._rids[request.id], self._received[request.id] = body["rid"], 0
        async with self._session.post("/generate", json=body, headers=headers) as response:
            if not response.ok:
                raise RunError(f"SGLang refused a request: {await response.text()}")
            ended = False
            async for event in read_events(response):
                if not ended:
                    self._take_event(request, event)
                    if ended := event.finish is not None:
                        self._forget(request)
        if not ended:
            raise self._server.error("ended an answer before its request had finished")

    def _forget(self, request: Request) -> None:
        """Free a request's id with its last event, since the answer may close many polls later."""
        del self._rids[request.id], self._received[request.id]
        if request.images and self._images and request not in self._waiting:
            self._images.release(request.id)
        self._interrupted.discard(request.id)
        self._cancelled.discard(request.id)
        self._wound_up.discard(request.id)

    def _generate_body(self, request: Request) -> dict[str, Any]:
        return {
            "rid": uuid.uuid4().hex,  # all ids have one length, because SGLang matches by prefix
            "input_ids": list(request.context),
            "image_data": self._image_data(request),
            "cache_salt": f"load-{self._loads}",  # no cache of other weights can match
            "priority": request.deadline,
            "stream": True,
            "return_logprob": True,
            "return_routed_experts": ROUTES.name in request.wanted_streams,
            "routed_experts_start_len": known_route_rows(request, self._model.architecture),
            "sampling_params": {
                "max_new_tokens": request.max_tokens,
                "stream_interval": request.report_every,
                "temperature": request.temperature,
                "stop_token_ids": self._model.stop_tokens,
                "sampling_seed": request.seed,
                "ignore_eos": not request.may_stop,
                # Spelled out, so that no default in the model's files can bias the sampler.
                "top_p": request.top_p,
                "top_k": -1,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
            },
        }

    def _image_data(self, request: Request) -> list[str] | None:
        if not request.images:
            return None
        assert self._images is not None
        return self._images.describe(request, self._model.architecture.image_token)

    def _take_event(self, request: Request, event: StreamEvent) -> None:
        if event.error is not None:
            raise self._server.error(f"failed a request: {event.error}")
        if request.id in self._cancelled:
            return
        is_wound_up = event.finish == "abort" and request.id in self._wound_up
        if event.finish == "abort" and not is_wound_up:
            if request.id not in self._interrupted:
                raise self._server.error(f"aborted a request: {event.meta_info.finish_reason}")
            self._waiting.append(request)
        try:
            outputs = take_event(
                request, event, self._received[request.id], self._model.architecture
            )
        except BadEvent as problem:
            raise self._server.error(str(problem)) from None
        for output in outputs:
            if output.version != self._version and not self._keeps_cache:
                raise self._server.error(f"serves {output.version}, not {self._version}")
            self._received[request.id] += len(output.tokens)
        self._outputs += outputs
        if is_wound_up:
            self._outputs.append(Output(request.id, [], [], self._version, "stop"))

    async def _close_session(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._session.close()


async def _open_session(url: str) -> aiohttp.ClientSession:
    # No timeout here: a response may take hours, and `Server.check` notices a frozen server.
    no_limit = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=no_limit, timeout=aiohttp.ClientTimeout())
