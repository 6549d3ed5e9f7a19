"""An episode with an environment that has `reset` and `step`."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from asyncrl.config.task import EnvSettings
from asyncrl.data.rows import Row
from asyncrl.envs.generate import Generate


class GymLoop:
    def __init__(self, environment_class: type, settings: EnvSettings) -> None:
        self._class, self._settings = environment_class, settings
        self._slots = asyncio.Semaphore(settings.max_concurrent)

    async def __call__(self, row: Row, generate: Generate) -> float:
        environment = await self._call(self._class, **self._settings.args)
        try:
            return await self._play(environment, row, generate)
        finally:
            if hasattr(environment, "close"):
                await self._call(environment.close)

    async def _play(self, environment: Any, row: Row, generate: Generate) -> float:
        opening = await self._call(environment.reset, row)
        opening = opening[0] if isinstance(opening, tuple) else opening  # Gym adds an info
        ids = generate.prompt if opening is None else generate.render(opening)
        total = 0.0
        while (turn := await generate(ids)).tokens:
            observation, reward, done, *rest = await self._call(environment.step, turn.text)
            total += float(reward)
            is_truncated = len(rest) == 2 and rest[0]  # Gymnasium's five values
            if done or is_truncated:
                break
            said = observation if isinstance(observation, list) else str(observation)
            ids = ids + turn.tokens + generate.reply(said)
        return total

    async def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        async with self._slots, asyncio.timeout(self._settings.timeout_s):
            if inspect.iscoroutinefunction(function):
                return await function(*args, **kwargs)
            return await asyncio.wrap_future(_in_thread(lambda: function(*args, **kwargs)))


def _in_thread(work: Callable[[], Any]) -> Future[Any]:
    """A thread of its own, because one that never returns would use up a pool's."""
    future: Future[Any] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        with contextlib.suppress(Exception):  # nobody waits for it any more
            try:
                future.set_result(work())
            except (Exception, SystemExit) as error:
                is_exit = isinstance(error, SystemExit | StopIteration)  # asyncio cannot pass these
                future.set_exception(RuntimeError(repr(error)) if is_exit else error)

    threading.Thread(target=run, name="environment", daemon=True).start()
    return future
