"""A driver plays an episode: it is an environment, an agent, or a loop that calls tools."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.config.env import EnvSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.envs.episode import Episode
from asyncrl.tasks.envs.generate import Generate
from asyncrl.tasks.envs.gym import GymLoop
from asyncrl.tasks.user_code import import_name

# A driver returns the episode's reward, a mapping with rewards and other numbers, or None.
PlayEpisode = Callable[[Episode], Awaitable[Any]]


def load_driver(settings: EnvSettings, say_once: Callable[[str], None] = print) -> PlayEpisode:
    """Return the driver that the settings describe, or raise `ConfigError` if it cannot work."""
    if settings.agent:
        from asyncrl.tasks.envs.agent import AgentLoop  # Only an agent needs an HTTP server.

        agent = import_name("env.agent", settings.agent)
        _check_call(settings, "env.agent", agent, ["row", "base_url", "api_key"])
        return AgentLoop(agent, settings, say_once)
    if not settings.fn:
        return _call_tools
    found = import_name("env.fn", settings.fn)
    is_class = inspect.isclass(found) and hasattr(found, "reset") and hasattr(found, "step")
    if not is_class and not inspect.iscoroutinefunction(found):
        raise ConfigError(
            f"env.fn: {settings.fn} must be a class with reset and step, or an async function."
        )
    _check_call(settings, "env.fn", found, [] if is_class else ["row", "generate"])
    if is_class:
        return GymLoop(found, settings)

    async def drive(episode: Episode) -> Any:
        return await episode.under_clock(found(episode.row, Generate(episode), **settings.args))

    return drive


async def _call_tools(episode: Episode) -> None:
    """Answer the model's calls, until it takes a turn without any."""
    generate = Generate(episode)
    ids = generate.prompt
    while results := await generate.use_tools(turn := await generate(ids)):
        ids = ids + turn.tokens + results


def _check_call(settings: EnvSettings, key: str, function: Any, arguments: list[str]) -> None:
    try:
        inspect.signature(function).bind(*arguments, **settings.args)
    except TypeError as error:
        raise ConfigError(
            f"{key}, env.args: cannot call {settings.driver} with "
            f"({', '.join([*arguments, *settings.args])}): {error}."
        ) from None
