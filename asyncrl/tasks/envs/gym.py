"""This module plays episodes with an environment that has `reset` and `step`."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncrl.config.env import EnvSettings
from asyncrl.tasks.envs.episode import Episode
from asyncrl.tasks.envs.generate import Generate
from asyncrl.tasks.envs.own_thread import OwnThread
from asyncrl.tasks.rewards.results import numbers_in


class GymLoop:
    """A gym loop plays each episode in a new environment, and collects its rewards.

    A turn that calls tools goes to the tools, and every other turn to `step`.
    """

    def __init__(self, environment_class: type, settings: EnvSettings) -> None:
        self._class, self._settings = environment_class, settings
        self._slots = asyncio.Semaphore(settings.max_concurrent)

    async def __call__(self, episode: Episode) -> dict[str, Any]:
        with contextlib.closing(OwnThread()) as thread:
            call = functools.partial(self._call, thread)
            environment = await call(functools.partial(self._class, **self._settings.args))
            try:
                return await self._play(environment, episode, call)
            finally:
                if hasattr(environment, "close"):
                    await call(environment.close)

    async def _play(self, environment: Any, episode: Episode, call: Any) -> dict[str, Any]:
        """Return each turn's reward, and the latest value of each number in the steps' infos."""
        generate, opening = Generate(episode), await call(environment.reset, episode.row)
        opening = opening[0] if isinstance(opening, tuple) else opening  # Gym adds an info
        ids = generate.prompt if opening is None else generate.render(opening)
        rewards, numbers = list[float](), dict[str, float]()
        while (turn := await generate(ids)).tokens:
            if results := await generate.use_tools(turn):
                ids = ids + turn.tokens + results
                rewards.append(0.0)
                continue
            observation, reward, done, *rest = await call(environment.step, turn.text)
            rewards.append(float(reward))
            numbers |= _numbers_of(rest[-1] if rest else None)
            is_truncated = len(rest) == 2 and rest[0]  # Gymnasium's five values
            if done or is_truncated:
                break
            said = observation if isinstance(observation, list) else str(observation)
            ids = ids + turn.tokens + generate.reply(said)
        numbers.pop("reward", None)
        return {"reward": sum(rewards), "turn_rewards": rewards, "infos": numbers}

    async def _call(self, thread: OwnThread, function: Callable[..., Any], *args: Any) -> Any:
        async with self._slots, asyncio.timeout(self._settings.timeout_s):
            if inspect.iscoroutinefunction(function):
                return await function(*args)
            return await asyncio.wrap_future(thread.submit(lambda: function(*args)))


def _numbers_of(info: Any) -> dict[str, float]:
    """Look only at an info's own entries, since the rest may be a whole board or a frame."""
    entries = info.items() if isinstance(info, dict) else []
    return numbers_in({key: x for key, x in entries if isinstance(key, str) and np.isscalar(x)})
