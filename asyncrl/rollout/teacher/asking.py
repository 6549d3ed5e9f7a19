"""A rollouter asks its teachers from an event loop on another thread, while it goes on sampling."""

import asyncio
import threading
from concurrent.futures import Future

import numpy as np

from asyncrl.config.distillation import teacher_for, teachers_of
from asyncrl.role import Role
from asyncrl.rollout.teacher.client import TeacherClient, TeacherFailed
from asyncrl.tasks.rewards.endpoint import open_session
from asyncrl.wire.messages import Task

CLOSE_S = 5

Verdict = list[np.ndarray] | str  # This holds each sequence's values, or the reason for a failure.


class Teachers:
    """This object holds a client for each of the run's teachers."""

    def __init__(self, role: Role) -> None:
        self._by_source = [teacher_for(role.config, task) for task in role.config.tasks()]
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._open(role))
        self._thread = threading.Thread(target=self._run, name="teachers", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> Future[Verdict] | None:
        """Start to score a finished response, or return None if its source has no teacher."""
        teacher = self._by_source[task.prompt.source_number]
        if teacher is None:
            return None
        return asyncio.run_coroutine_threadsafe(_score(self._clients[teacher], task), self._loop)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(CLOSE_S)

    async def _open(self, role: Role) -> None:
        self._session = open_session(
            min(role.config.teacher.timeout_s, role.config.faults.frozen_s)
        )
        teachers = teachers_of(role.config)
        self._clients = {name: TeacherClient(role, name, self._session) for name in teachers}

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
            runner.run(self._session.close())


async def _score(client: TeacherClient, task: Task) -> Verdict:
    group = task.prompt.row if task.group is None else task.group
    calls = [
        asyncio.create_task(client.logprobs(each.prompt_in(task.prompt), each.tokens, group))
        for each in task.so_far.sequences
    ]
    try:
        return await asyncio.gather(*calls)
    except TeacherFailed as failure:
        return str(failure)
    finally:
        for call in calls:
            call.cancel()
