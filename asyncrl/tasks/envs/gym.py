"""This module plays episodes with an environment that has `reset` and `step`."""

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from asyncrl.config.task import EnvSettings
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.envs.generate import Generate


class GymLoop:
    """A gym loop plays each episode in a new environment, and returns the sum of its rewards."""

    def __init__(self, environment_class: type, settings: EnvSettings) -> None:
        self._class, self._settings = environment_class, settings
        self._slots = asyncio.Semaphore(settings.max_concurrent)

    async def __call__(self, row: Row, generate: Generate) -> float:
        with contextlib.closing(_OwnThread()) as thread:
            call = functools.partial(self._call, thread)
            environment = await call(functools.partial(self._class, **self._settings.args))
            try:
                return await self._play(environment, row, generate, call)
            finally:
                if hasattr(environment, "close"):
                    await call(environment.close)

    async def _play(self, environment: Any, row: Row, generate: Generate, call: Any) -> float:
        opening = await call(environment.reset, row)
        opening = opening[0] if isinstance(opening, tuple) else opening  # Gym adds an info
        ids = generate.prompt if opening is None else generate.render(opening)
        total = 0.0
        while (turn := await generate(ids)).tokens:
            observation, reward, done, *rest = await call(environment.step, turn.text)
            total += float(reward)
            is_truncated = len(rest) == 2 and rest[0]  # Gymnasium's five values
            if done or is_truncated:
                break
            said = observation if isinstance(observation, list) else str(observation)
            ids = ids + turn.tokens + generate.reply(said)
        return total

    async def _call(self, thread: "_OwnThread", function: Callable[..., Any], *args: Any) -> Any:
        async with self._slots, asyncio.timeout(self._settings.timeout_s):
            if inspect.iscoroutinefunction(function):
                return await function(*args)
            return await asyncio.wrap_future(thread.submit(lambda: function(*args)))


class _OwnThread:
    """This thread makes all of one episode's calls, as SQLite needs.

    Unlike a pool's thread, it can be abandoned.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="environment", daemon=True).start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((work, future))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._calls.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(work())
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, StopIteration):
                    future.set_exception(error)
                else:  # asyncio cannot pass these on
                    stand_in = RuntimeError(repr(error))
                    future.set_exception(stand_in.with_traceback(error.__traceback__))
