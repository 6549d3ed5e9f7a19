"""An agent is the user's program, which reaches the model through OpenAI's chat completions."""

import asyncio
import contextlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from asyncrl.config.env import EnvSettings
from asyncrl.tasks.envs.agent.conversation import Conversation
from asyncrl.tasks.envs.agent.server import AgentServer
from asyncrl.tasks.envs.episode import Episode
from asyncrl.tasks.envs.own_thread import OwnThread

FAILED_AT_A_LIMIT = (
    "warning: env.agent raised an exception after a reply was cut off or refused at a limit, such "
    "as env.max_turns or rollout.max_new_tokens. Such an episode gets an env reward of 0. The "
    "rollouter's log has the exception."
)


class AgentLoop:
    """An agent loop calls the agent once for each episode, with a URL and a key of its own."""

    def __init__(
        self, agent: Callable[..., Any], settings: EnvSettings, say_once: Callable[[str], None]
    ) -> None:
        self._agent, self._args, self._say = agent, settings.args, say_once
        self._said: set[str] = set()
        self._server = AgentServer()

    async def __call__(self, episode: Episode) -> Any:
        async with self._server.serving(Conversation(episode, self._say_once)) as (url, key):
            try:
                return await episode.under_clock(self._call(episode.row, url, key))
            except Exception:
                # To set the group aside would hide all long episodes from training.
                was_limited = episode.has_met_limit or episode.finish == "length"
                if not was_limited or episode.last_sequence is None:
                    raise
                if FAILED_AT_A_LIMIT not in self._said:
                    traceback.print_exc()
                self._say_once(FAILED_AT_A_LIMIT)
                return 0.0

    async def _call(self, *arguments: Any) -> Any:
        if inspect.iscoroutinefunction(self._agent):
            return await self._agent(*arguments, **self._args)
        with contextlib.closing(OwnThread()) as thread:
            running = thread.submit(lambda: self._agent(*arguments, **self._args))
            result = await asyncio.wrap_future(running)
        return await result if inspect.isawaitable(result) else result

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)
