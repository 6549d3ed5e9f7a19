"""Episodes run on a thread beside the sampler, and ask it for turns through `Episodes.events`."""

import asyncio
import contextvars
import inspect
import json
import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from asyncrl.config.task import EnvSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.prompt_parts import PromptParts
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.envs.generate import Budget, Generate, TurnRequest
from asyncrl.tasks.envs.gym import GymLoop
from asyncrl.tasks.envs.loop import ON_EXIT, LoopThread
from asyncrl.tasks.envs.tools import ToolLoop
from asyncrl.tasks.user_code import import_name
from asyncrl.tasks.workers.calls import error_text
from asyncrl.trajectory import Prompt

BLOCKED_GRACE_S = 2  # beyond env.timeout_s, so that a short overrun costs only its own episode

EPISODE: contextvars.ContextVar[int] = contextvars.ContextVar("episode")

EpisodeFunction = Callable[[Row, Generate], Awaitable[float | None]]


@dataclass(frozen=True)
class TurnWanted:
    """This event asks the sampler for an episode's next turn."""

    episode: int
    order: TurnRequest
    answer: Future[tuple[list[int], str]]  # the turn's tokens, and why it ended


@dataclass(frozen=True)
class Ended:
    """This event tells the sampler that an episode is over, and how it ended."""

    episode: int
    finish: str
    turns: int = 0
    reward: float | None = None
    error: str | None = None


class LoopBlocked(RuntimeError):
    """Async code keeps all episodes from running. `episode` is the one that it belongs to."""

    def __init__(self, text: str, episode: int | None) -> None:
        super().__init__(text)
        self.episode = episode


def load_episode_function(settings: EnvSettings) -> EpisodeFunction:
    """Return what `env.fn` names, as a function of a row and `generate`."""
    assert settings.fn is not None
    found = import_name("env.fn", settings.fn)
    is_class = inspect.isclass(found) and hasattr(found, "reset") and hasattr(found, "step")
    if not is_class and not inspect.iscoroutinefunction(found):
        raise ConfigError(
            f"env.fn: {settings.fn} must be a class with reset and step, or an async function."
        )
    try:
        inspect.signature(found).bind(*([] if is_class else ["row", "generate"]), **settings.args)
    except TypeError as error:
        raise ConfigError(f"env.fn, env.args: cannot call {settings.fn}: {error}.") from None
    if is_class:
        return GymLoop(found, settings)

    async def drive(row: Row, generate: Generate) -> float | None:
        async with asyncio.timeout(settings.timeout_s) as generate._clock:
            return await found(row, generate, **settings.args)

    return drive


class Episodes:
    """This class runs all of a replica's episodes, in one event loop on a thread of its own."""

    def __init__(self, settings: EnvSettings, renderer: Renderer, start_s: float) -> None:
        self._settings, self._renderer = settings, renderer
        self._drive = (
            load_episode_function(settings)
            if settings.fn
            else ToolLoop(settings, renderer, start_s)
        )
        self._events: queue.SimpleQueue[TurnWanted | Ended] = queue.SimpleQueue()
        self._running: dict[int, Future[None]] = {}  # asyncio itself does not keep a task alive
        self._thread = LoopThread("episodes")
        self._failure: BaseException | None = None

    def start(self, episode: int, prompt: Prompt, budget: Budget) -> None:
        def forget(running: Future[None]) -> None:
            self._running.pop(episode, None)
            if not running.cancelled():
                self._failure = self._failure or running.exception()

        playing = self._run(episode, prompt, budget)
        running = asyncio.run_coroutine_threadsafe(playing, self._thread.loop)
        self._running[episode] = running
        running.add_done_callback(forget)

    def cancel(self, episode: int) -> None:
        if running := self._running.get(episode):
            running.cancel()

    def events(self) -> list[TurnWanted | Ended]:
        """Take the events that have arrived since the last call, without waiting.

        Raise if the episodes cannot go on: their loop has died or is blocked, or the tools' pool
        has failed.
        """
        # These are taken first, so that none that a failure has caused gets past the check.
        events = [self._events.get() for _ in range(self._events.qsize())]
        self._check()
        return events

    def close(self) -> None:
        if isinstance(self._drive, ToolLoop):
            self._drive.pool.close()
        self._thread.close()

    def _check(self) -> None:
        failure, timeout_s = self._failure or self._thread.failure, self._settings.timeout_s
        if isinstance(self._drive, ToolLoop):
            failure = failure or self._drive.pool.failure
        elif stack := self._thread.blocked_at(timeout_s + BLOCKED_GRACE_S):
            raise LoopBlocked(
                f"env.fn has blocked all episodes for longer than env.timeout_s={timeout_s:g}. "
                f"Async code must not block, and this does:\n{stack}",
                self._thread.blocker_context().get(EPISODE),
            )
        if failure is not None:
            raise RuntimeError(f"The episodes cannot go on: {failure!r}") from failure

    async def _run(self, episode: int, prompt: Prompt, budget: Budget) -> None:
        async def sample(order: TurnRequest) -> tuple[list[int], str]:
            wanted = TurnWanted(episode, order, Future())
            wanted.answer.set_running_or_notify_cancel()  # the sampler will answer, come what may
            self._events.put(wanted)
            return await asyncio.wrap_future(wanted.answer)

        def end_with(error: BaseException) -> None:
            exits.append(error)
            assert task is not None
            task.cancel()

        exits: list[BaseException] = []
        task = asyncio.current_task()
        ON_EXIT.set(end_with)
        EPISODE.set(episode)
        reference = json.loads(prompt.reference)
        row, parts = reference["row"], PromptParts(**reference.get("parts", {}))
        ids, has_images = list(prompt.tokens), bool(prompt.images)
        generate = Generate(
            ids, row, budget, self._settings, self._renderer, sample, parts, has_images
        )
        try:
            reward: Any = await self._drive(row, generate)
            if exits:  # the user's code has swallowed the cancellation
                raise exits[0]
            if generate._finish is None or generate._is_sampling:
                raise RuntimeError("The episode must await at least one turn, and every turn.")
            reward = None if reward is None else float(reward)
            ended = Ended(episode, generate._finish, generate._turns, reward)
        except BaseException as error:
            text = error_text(exits[0] if exits else error)
            if isinstance(error, TimeoutError) and not error.args:
                text += f"No answer within env.timeout_s={self._settings.timeout_s:g}."
            ended = Ended(episode, "error", error=text)
        self._events.put(ended)
