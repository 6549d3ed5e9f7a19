"""A teacher's server starts here. It answers `/generate` for whoever has its key."""

import asyncio
import hmac
import socket
import threading
from typing import Protocol

from aiohttp import web

from asyncrl.config.distillation import teacher_servers
from asyncrl.records.files import write_atomically
from asyncrl.role import Role
from asyncrl.rollout.teacher.protocol import key_of

MAX_REQUEST_BYTES = 2**26
BACKLOG = 4096  # Every replica may connect at once.


class TeacherBackend(Protocol):
    """A backend computes the values. Its model is loaded by the time that it has been made."""

    async def answer(self, body: bytes) -> web.Response:
        """Answer one request, on the thread of the HTTP server."""

    def work_once(self) -> None:
        """Compute or wait for a moment on the main thread, and raise if the model is lost."""


def main(role: Role) -> None:
    role.heartbeat.doing = "loading its model"
    backend = _start_backend(role)
    listener = socket.create_server((role.spec.ip, 0), backlog=BACKLOG)
    arguments = (listener, key_of(role.key, role.spec.name), backend)
    threading.Thread(target=_serve_http, args=arguments, name="http", daemon=True).start()
    address = f"{role.spec.ip}:{listener.getsockname()[1]}"
    write_atomically(role.folder.address_of(role.spec.name), address.encode())
    role.heartbeat.announce_ready()
    while True:
        backend.work_once()


def _start_backend(role: Role) -> TeacherBackend:
    facts = role.spec.model.teachers[teacher_servers(role.config)[role.spec.index]]
    if role.config.rollout.engine == "sglang":
        from asyncrl.rollout.teacher.on_sglang import SglangTeacher

        return SglangTeacher(role, facts)

    from asyncrl.rollout.teacher.embedded import EmbeddedTeacher
    from asyncrl.rollout.teacher.model import TeacherModel

    model = TeacherModel(facts, role.config.run.device, role.config.rollout.dtype)
    return EmbeddedTeacher(model, facts.context_length, role.heartbeat)


def _serve_http(listener: socket.socket, key: str, backend: TeacherBackend) -> None:
    async def generate(request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {key}".encode()):
            return web.Response(status=401, text="The key is wrong.")
        return await backend.answer(await request.read())

    async def serve() -> None:
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_post("/generate", generate)
        # A rollouter hangs up on the request of a cancelled lease, which is then not computed.
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        await asyncio.Event().wait()

    asyncio.run(serve())
