"""The endpoint serves a replica's agents on loopback. Each episode has its own URL and key."""

import asyncio
import contextlib
import contextvars
import itertools
import os
import secrets
import traceback
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web

from asyncrl.tasks.envs.agent.conversation import Conversation
from asyncrl.tasks.envs.agent.request import ApiError, read_request
from asyncrl.tasks.envs.agent.response import as_events, completion_of

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 2**26
IDLE_CONNECTION_S = 120  # An agent that never closes its client must not use up all sockets.
WAITING_CONNECTIONS = 4096  # All of a step's episodes may connect at one moment.
MODELS = {
    "object": "list",
    "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "asyncrl"}],
}


@dataclass
class _Seat:
    conversation: Conversation
    key: str = field(default_factory=lambda: f"sk-{secrets.token_hex(24)}")
    pending: set[asyncio.Task] = field(default_factory=set)


class AgentServer:
    """The server starts with the first episode, in the event loop in which the agents run."""

    def __init__(self) -> None:
        self._seats: dict[str, _Seat] = {}
        self._numbers = itertools.count()
        self._port: asyncio.Task[int] | None = None

    @contextlib.asynccontextmanager
    async def serving(self, conversation: Conversation) -> AsyncIterator[tuple[str, str]]:
        """Give a conversation a base URL and a key, which work until the block ends."""
        if self._port is None:  # The server must not inherit this episode's context variables.
            self._port = asyncio.create_task(self._start(), context=contextvars.Context())
        port, name = await asyncio.shield(self._port), f"episode-{next(self._numbers)}"
        seat = self._seats[name] = _Seat(conversation)
        try:
            yield f"http://{HOST}:{port}/{name}/v1", seat.key
        finally:
            del self._seats[name]
            for request in seat.pending:
                request.cancel()

    async def _start(self) -> int:
        # Clients would send even a request for loopback to the proxy that many clusters set.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if direct != "*":
            hosts = ",".join(filter(None, [direct, HOST]))
            os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, keepalive_timeout=IDLE_CONNECTION_S)
        await runner.setup()
        await web.TCPSite(runner, HOST, 0, backlog=WAITING_CONNECTIONS).start()
        return runner.addresses[0][1]

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._answer(request)
        except ApiError as refusal:
            error = refusal
        except web.HTTPRequestEntityTooLarge:
            message = f"A request may have at most {MAX_REQUEST_BYTES:,} bytes."
            error = ApiError(message, "request_too_large", 413)
        except Exception as failure:
            traceback.print_exc()
            error = ApiError(f"The endpoint failed: {failure!r}", "internal_error", 500)
        return web.json_response(error.body, status=error.status)

    async def _answer(self, request: web.Request) -> web.Response:
        name, _, route = request.match_info["path"].partition("/")
        self._seat_for(name, request)
        if (request.method, route) == ("GET", "v1/models"):
            return web.json_response(MODELS)
        if (request.method, route) != ("POST", "v1/chat/completions"):
            message = "asyncrl serves only POST /chat/completions and GET /models."
            raise ApiError(message, "unknown_url", 404)
        asked = read_request(await request.read())
        seat = self._seat_for(name, request)  # The episode may have ended meanwhile.
        sampling = asyncio.create_task(seat.conversation.complete(asked))
        seat.pending.add(sampling)
        await asyncio.wait([sampling])
        seat.pending.remove(sampling)
        if sampling.cancelled():
            raise ApiError("The episode ended before the reply did.", "episode_ended")
        completion = completion_of(asked.model, *sampling.result())
        if not asked.stream:
            return web.json_response(completion)
        events = as_events(completion, bool((asked.stream_options or {}).get("include_usage")))
        return web.Response(text=events, content_type="text/event-stream")

    def _seat_for(self, name: str, request: web.Request) -> _Seat:
        seat, given = self._seats.get(name), request.headers.get("Authorization", "")
        if seat and given.isascii() and secrets.compare_digest(given, f"Bearer {seat.key}"):
            return seat
        message = "The API key is not that of this URL's episode, or the episode has ended."
        raise ApiError(message, "invalid_api_key", 401)
