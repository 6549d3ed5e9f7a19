"""This teacher passes each request on to an SGLang server, which listens only on loopback."""

import asyncio
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from asyncrl.config.distillation import as_teachers_engine
from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import open_source
from asyncrl.role import Role, TeacherFacts
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.rollout.teacher.protocol import TeacherApi
from asyncrl.tasks.rewards.endpoint import RequestFailed, Unavailable, open_session

POLL_S = 0.2


class SglangTeacher:
    """This `TeacherBackend` watches its server, and fails if that dies or freezes."""

    def __init__(self, role: Role, facts: TeacherFacts) -> None:
        config, self._heartbeat = as_teachers_engine(role.config), role.heartbeat
        config.rollout.sglang_args = config.rollout.sglang_args | {"load_format": "safetensors"}
        files = _link_model(Path(facts.folder), role.staging / "model")
        log = role.folder.logs / f"{role.spec.name}-sglang.log"
        self._server = Server(config, role.spec.model, files, role.staging, log, seed=0)
        self._timeout_s = config.teacher.timeout_s
        self._session: aiohttp.ClientSession | None = None
        self._open_requests, self._has_answered = 0, False
        asyncio.run(self._wait_until_ready())

    async def answer(self, body: bytes) -> web.Response:
        self._session = self._session or open_session(self._timeout_s)
        headers = {"Authorization": f"Bearer {self._server.api_key}"}
        headers["Content-Type"] = "application/json"
        self._open_requests += 1
        try:
            url = f"{self._server.url}/generate"
            async with self._session.post(url, data=body, headers=headers) as reply:
                content, self._has_answered = await reply.read(), True
                return web.Response(body=content, status=reply.status)
        except aiohttp.ClientError as error:
            return web.Response(status=503, text=f"SGLang did not answer: {error!r}")
        finally:
            self._open_requests -= 1

    def work_once(self) -> None:
        time.sleep(POLL_S)
        has_answered, self._has_answered = self._has_answered, False
        if has_answered:
            self._server.note_tokens()
            self._heartbeat.advance()
        self._heartbeat.has_work = self._open_requests > 0
        self._heartbeat.doing = f"waiting for its engine to score {self._open_requests} sequences"
        self._server.check(owes_answer=self._heartbeat.has_work and not has_answered)

    async def _wait_until_ready(self) -> None:
        """Wait for a first prefill. The driver's `faults.start_s` bounds this wait."""
        async with open_session(self._timeout_s) as session:
            url = self._server.url.replace("//", f"//:{self._server.api_key}@")
            first = asyncio.create_task(_first_prefill(TeacherApi(url, session)))
            while not (await asyncio.wait([first], timeout=POLL_S))[0]:
                self._server.check(owes_answer=False)
            try:
                first.result()
            except RequestFailed as failure:
                raise self._server.error(f"cannot score tokens. {failure}") from None


async def _first_prefill(api: TeacherApi) -> None:
    while True:
        try:
            await api.call("/ready")
            break
        except Unavailable:
            await asyncio.sleep(POLL_S)
    await api.logprobs([0, 1], [2, 3])


def _link_model(folder: Path, target: Path) -> Path:
    """Link a model's weights beside a config that states its whole context, as SGLang needs."""
    open_source(ModelSettings(path=str(folder))).hf_config.save_pretrained(target)
    for file in folder.iterdir():
        if not (target / file.name).exists():
            (target / file.name).symlink_to(file)
    return target
