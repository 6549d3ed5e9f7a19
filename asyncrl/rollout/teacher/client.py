"""A client asks one teacher, spreads the requests over its servers, and waits out their outages."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import Sequence

import aiohttp
import numpy as np

from asyncrl.config.distillation import teacher_servers
from asyncrl.config.teacher import public_name
from asyncrl.role import Role
from asyncrl.rollout.teacher.protocol import TeacherApi, key_of
from asyncrl.tasks.rewards.endpoint import RequestFailed, Unavailable
from asyncrl.wire.status import role_name

REQUESTS_PER_SERVER = 64
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 4.0
WORTH_TELLING_S = 3.0


class TeacherFailed(Exception):
    """A teacher has failed for good on a sequence. The argument is the text for the user."""


class TeacherClient:
    """An outage lasts from a teacher's first failure that may pass until its next success."""

    def __init__(self, role: Role, teacher: str, session: aiohttp.ClientSession) -> None:
        self._role, self._teacher, self._session = role, teacher, session
        self._name, self._settings = public_name(teacher), role.config.teacher
        self._vocabulary = role.spec.model.teachers[teacher].vocab_size
        servers = enumerate(teacher_servers(role.config))
        self._roles = [role_name("teacher", number) for number, x in servers if x == teacher]
        self._apis: dict[str, TeacherApi] = {}  # by role, until a request there fails
        self._slots = asyncio.Semaphore(REQUESTS_PER_SERVER * max(1, len(self._roles)))
        self._patience_s = self._settings.outage_s + role.config.faults.start_s * bool(self._roles)
        self._outage_began_at: float | None = None
        self._has_told_of_outage = False

    async def logprobs(
        self, prompt: Sequence[int], tokens: Sequence[int], group: int
    ) -> np.ndarray:
        """Score a sequence, or raise `TeacherFailed`. A group's sequences go to one server."""
        if not tokens:
            return np.empty(0, np.float32)
        try:
            if (highest := max(max(prompt), max(tokens))) >= self._vocabulary:
                raise RequestFailed(f"The id {highest} is beyond its vocabulary.")
            async with self._slots:
                try:
                    return await self._ask_patiently(prompt, tokens, group)
                except Unavailable:
                    raise
                except RequestFailed:
                    return await self._ask_patiently(prompt, tokens, group + 1)
        except RequestFailed as failure:
            waited = f" It was waited for until {self._patience_s:g} s had passed."
            text = f"{failure}{waited * isinstance(failure, Unavailable)}"
            raise TeacherFailed(f"The teacher {self._name} failed. {text}") from None

    async def _ask_patiently(
        self, prompt: Sequence[int], tokens: Sequence[int], first_server: int
    ) -> np.ndarray:
        servers, back_off_s = itertools.count(first_server), FIRST_PAUSE_S
        failing_since = None
        while True:
            try:
                values = await self._ask(prompt, tokens, next(servers))
            except Unavailable as failure:
                now = time.monotonic()
                failing_since = failing_since or now
                self._outage_began_at = self._outage_began_at or now
                left_s = min(failing_since, self._outage_began_at) + self._patience_s - now
                if left_s <= 0:
                    raise
                if now - self._outage_began_at > WORTH_TELLING_S:
                    self._tell_of_outage(failure)
                pause_s = max(back_off_s * random.uniform(0.5, 1), failure.retry_after_s or 0)
                back_off_s = min(2 * back_off_s, LONGEST_PAUSE_S)
                await asyncio.sleep(min(pause_s, left_s))
                continue
            if self._has_told_of_outage:
                self._role.heartbeat.say(f"The teacher {self._name} answers again.")
            self._outage_began_at, self._has_told_of_outage = None, False
            return values

    async def _ask(self, prompt: Sequence[int], tokens: Sequence[int], server: int) -> np.ndarray:
        name = self._roles[server % len(self._roles)] if self._roles else ""
        try:
            if name not in self._apis:
                self._apis[name] = TeacherApi(self._url_of(name), self._session)
            async with asyncio.timeout(self._settings.timeout_s):
                return await self._apis[name].logprobs(prompt, tokens)
        except (TimeoutError, RequestFailed) as failure:
            self._apis.pop(name, None)  # A restarted server has another port.
            if isinstance(failure, RequestFailed):
                raise
            limit = f"teacher.timeout_s={self._settings.timeout_s:g}"
            raise RequestFailed(f"It gave no result within {limit}.") from None

    def _url_of(self, role: str) -> str:
        if not role:
            return self._teacher
        file = self._role.folder.address_of(role)
        try:
            os.listdir(file.parent)  # NFS would otherwise remember that the file was absent.
            return f"http://:{key_of(self._role.key, role)}@{file.read_text()}"
        except OSError:
            raise Unavailable(f"{role} is not ready.") from None

    def _tell_of_outage(self, failure: Unavailable) -> None:
        """The driver already tells of the servers that the run starts and restarts."""
        if not (self._roles or self._has_told_of_outage):
            self._has_told_of_outage = True
            wait = f"The run waits for up to teacher.outage_s={self._settings.outage_s:g}."
            self._role.heartbeat.say(f"The teacher is away. {failure} {wait}")
