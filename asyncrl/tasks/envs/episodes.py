"""Episodes run on a thread beside the sampler, and ask it for turns through `Episodes.events`."""

import asyncio
import contextlib
import contextvars
import json
import math
import queue
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from asyncrl.config.env import EnvSettings
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.envs.dialect import Dialect
from asyncrl.tasks.envs.drivers import load_driver
from asyncrl.tasks.envs.episode import Budget, Episode, TurnRequest
from asyncrl.tasks.envs.loop import ON_EXIT, LoopThread
from asyncrl.tasks.envs.tools import Toolbox
from asyncrl.tasks.rewards.results import numbers_in, split_off_placed
from asyncrl.tasks.workers.calls import error_text
from asyncrl.trajectory import Prompt, TurnEnd

BLOCKED_GRACE_S = 2  # beyond env.timeout_s, so that a short overrun costs only its own episode
SYNC_AGENT = "Declare an agent that uses a sync client with a plain def. "

EPISODE: contextvars.ContextVar[int] = contextvars.ContextVar("episode")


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
    last_sequence: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    chat: str = ""  # This JSON holds the episode's messages.
    turn_ends: list[TurnEnd] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)  # one for each of `turn_ends`, or none


class LoopBlocked(RuntimeError):
    """Async code keeps all episodes from running. `episode` is the one that it belongs to."""

    def __init__(self, text: str, episode: int | None) -> None:
        super().__init__(text)
        self.episode = episode


class Episodes:
    """This class runs a replica's episodes of one `env`, in an event loop on its own thread."""

    def __init__(
        self,
        settings: EnvSettings,
        renderer: Renderer,
        start_s: float,
        say_once: Callable[[str], None] = print,
    ) -> None:
        self.timeout_s = settings.timeout_s
        self._settings, self._dialect = settings, Dialect(renderer)
        self._drive = load_driver(settings, say_once)
        self._toolbox = Toolbox(settings, start_s) if settings.has_tools else None
        self._events: queue.SimpleQueue[TurnWanted | Ended] = queue.SimpleQueue()
        self._running: dict[int, Future[None]] = {}  # asyncio itself does not keep a task alive
        self._thread = LoopThread("episodes")
        self._failure: BaseException | None = None

    @property
    def tool_answered_at(self) -> float:
        return self._toolbox.answered_at if self._toolbox else -math.inf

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
        if self._toolbox:
            self._toolbox.close()
        self._thread.close()

    def _check(self) -> None:
        failure, timeout_s = self._failure or self._thread.failure, self._settings.timeout_s
        failure = failure or (self._toolbox.failure if self._toolbox else None)
        if self._settings.driver and (
            stack := self._thread.blocked_at(timeout_s + BLOCKED_GRACE_S)
        ):
            key, advice = ("env.agent", SYNC_AGENT) if self._settings.agent else ("env.fn", "")
            raise LoopBlocked(
                f"{key} has blocked all episodes for longer than env.timeout_s={timeout_s:g}. "
                f"{advice}Async code must not block, and this does:\n{stack}",
                self._thread.blocker_context().get(EPISODE),
            )
        if failure is not None:
            raise RuntimeError(f"The episodes cannot go on: {failure!r}") from failure

    async def _run(self, episode: int, prompt: Prompt, budget: Budget) -> None:
        async def sample(order: TurnRequest) -> tuple[list[int], str]:
            if has_ended:
                raise asyncio.CancelledError
            wanted = TurnWanted(episode, order, Future())
            wanted.answer.set_running_or_notify_cancel()  # so that the sampler can always answer
            self._events.put(wanted)
            answers.append(asyncio.wrap_future(wanted.answer))
            return await answers[-1]

        def end_with(error: BaseException) -> None:
            exits.append(error)
            assert task is not None
            task.cancel()

        exits: list[BaseException] = []
        answers: list[asyncio.Future[tuple[list[int], str]]] = []
        has_ended = False
        task = asyncio.current_task()
        ON_EXIT.set(end_with)
        EPISODE.set(episode)
        try:
            playing = Episode(prompt, budget, self._settings, self._dialect, sample)
            async with contextlib.AsyncExitStack() as stack:
                if self._toolbox:
                    tools = self._toolbox.for_episode(playing.row, playing.figures)
                    playing.run_tool = await stack.enter_async_context(tools)
                result = await self._drive(playing)
            if exits:  # the user's code has swallowed the cancellation
                raise exits[0]
            ended = _end_of(episode, playing, result)
        except BaseException as error:
            text = error_text(exits[0] if exits else error)
            if isinstance(error, TimeoutError) and not error.args:
                text += f"No answer within env.timeout_s={self._settings.timeout_s:g}."
            ended = Ended(episode, "error", error=text)
        has_ended = True
        if not self._thread.loop.is_closed():
            for answer in answers:  # A task that the episode leaves behind must not wait for ever.
                answer.cancel()
        self._events.put(ended)


def _end_of(number: int, episode: Episode, result: Any) -> Ended:
    """Describe an episode whose driver has returned this result."""
    if episode.finish is None or episode.last_sequence is None:
        raise RuntimeError("The episode must await at least one turn of the model.")
    reward, turn_rewards, figures = result, None, dict(episode.figures)
    if isinstance(result, dict):
        name = "env.agent" if episode.settings.agent else "env.fn"
        placed, others = split_off_placed(result, name)
        if "token_rewards" in placed:
            raise ValueError(f"{name} may return turn_rewards, but only reward.fn token_rewards.")
        reward = others.pop("reward") if "reward" in others else others.pop("score", None)
        figures |= {f"env/{key}": value for key, value in numbers_in(others).items()}
        if (given := placed.get("turn_rewards")) is not None:
            turn_rewards = _of_turns_with_tokens(given, episode.answers, name)
            reward = sum(given) if reward is None else reward
    return Ended(
        number,
        episode.finish,
        episode.turns,
        reward=None if reward is None else float(reward),
        last_sequence=episode.last_sequence,
        figures=figures,
        chat=json.dumps(episode.messages(), default=str, skipkeys=True),
        turn_ends=[end for end in episode.answers if end],
        turn_rewards=turn_rewards or [],
    )


def _of_turns_with_tokens(
    rewards: list[float], answers: list[TurnEnd | None], name: str
) -> list[float]:
    """The rewards may count the empty turns too, which an agent cannot tell from short ones."""
    if len(rewards) == len(answers):
        return [reward for reward, end in zip(rewards, answers, strict=True) if end]
    if len(rewards) != (turns := len(answers) - answers.count(None)):
        raise ValueError(
            f"{name} returned {len(rewards)} turn_rewards, but the episode needs {turns}, one for "
            "each turn."
        )
    return rewards
