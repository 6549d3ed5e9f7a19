"""The toolbox takes each of the model's calls to the tool that it names, and counts the calls."""

import asyncio
import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent import futures
from dataclasses import dataclass, field

from asyncrl.config.env import EnvSettings
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.envs.dialect import ToolCall
from asyncrl.tasks.envs.episode import RunTool
from asyncrl.tasks.tools.host import ToolResult, ToolStatus, ToolsUnavailable
from asyncrl.tasks.tools.python import FunctionHost, InstanceHost
from asyncrl.tasks.tools.runners import EpisodeRunner, SharedRunner, ToolGroup
from asyncrl.tasks.tools.schemas import tool_schemas
from asyncrl.tasks.tools.servers import host_for
from asyncrl.tasks.tools.starter import WorkerStarter
from asyncrl.tasks.workers.process import Worker, WorkerError

__all__ = ["Toolbox", "tool_schemas"]

MOST_TOOLS_BY_NAME = 16  # With more tools than this, the metrics have only the totals.
CLOSE_GRACE_S = 5  # When a replica stops, its open instances get this long to close.
FIGURES = ("tools/calls", "tools/errors", "tools/seconds")


@dataclass(eq=False)
class _EpisodeTools:
    row: Row
    figures: dict[str, float]
    runners: dict[ToolGroup, EpisodeRunner] = field(default_factory=dict)
    # A lock wakes its waiters in order, so an instance gets its calls as the model wrote them.
    locks: dict[ToolGroup, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    has_ended: bool = False

    def end(self) -> list[futures.Future[None]]:
        self.has_ended = True
        return [runner.end() for runner in list(self.runners.values())]


class Toolbox:
    """A toolbox runs the tools of all episodes of one replica.

    Tools run in processes, because the model chooses the arguments: 9**9**9 never returns.
    """

    def __init__(self, settings: EnvSettings, start_s: float) -> None:
        self._settings, self._starter = settings, WorkerStarter(settings, start_s)
        self._slots = asyncio.Semaphore(settings.max_concurrent)
        self._groups: dict[str, ToolGroup] = {}  # Its keys are the names of all tools.
        self._shared: dict[ToolGroup, SharedRunner] = {}
        self._episodes: set[_EpisodeTools] = set()
        self._failure: BaseException | None = None
        self._closed = False
        self.answered_at = -math.inf  # The latest call got its result at this monotonic time.
        self._found = futures.ThreadPoolExecutor(1, "tools").submit(self._find_tools)

    @property
    def failure(self) -> BaseException | None:
        """This is set when no tool can be run any more, which is no fault of the model."""
        if not self._closed and not self._starter.forker.is_alive:
            return self._failure or WorkerError("The process that forks the tools' workers died.")
        return None if self._closed else self._failure

    @contextlib.asynccontextmanager
    async def for_episode(self, row: Row, figures: dict[str, float]) -> AsyncIterator[RunTool]:
        """Give an episode its tools. They add their metrics to `figures`, which start at 0."""
        await asyncio.shield(asyncio.wrap_future(self._found))
        for name in [None, *self._groups]:
            figures.update(dict.fromkeys(self._figures_of(name), 0.0))
        self._episodes.add(episode := _EpisodeTools(row, figures))
        try:
            yield functools.partial(self._run, episode)
        finally:
            try:
                await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, episode.end())))
            finally:
                self._episodes.discard(episode)

    def close(self) -> None:
        self._closed = True
        endings = [ending for episode in list(self._episodes) for ending in episode.end()]
        futures.wait(endings, CLOSE_GRACE_S)
        self._starter.close()

    def _find_tools(self) -> None:
        """Ask workers for the tools' names, so that this process runs none of the tools' code."""
        try:
            if self._settings.tools:
                self._find_python_tools()
            for server in self._settings.mcp:
                group = ToolGroup(server.label, functools.partial(host_for, server))
                worker = self._starter.start(group.make, group.label)
                schemas = self._starter.ask(worker, group.label, "schemas")
                self._groups |= {schema["name"]: group for schema in schemas}
                self._keep_or_close(worker, group, is_shared=server.stateless)
        except BaseException as error:
            self._failure = error
            raise

    def _find_python_tools(self) -> None:
        entries = self._settings.tools
        functions = ToolGroup("env.tools", functools.partial(FunctionHost, entries))
        groups = {x: ToolGroup(x, functools.partial(InstanceHost, x)) for x in entries}
        worker = self._starter.start(functions.make, functions.label)
        owners = self._starter.ask(worker, functions.label, "owners")
        self._groups |= {name: groups.get(entry, functions) for name, entry in owners.items()}
        self._keep_or_close(worker, functions, is_shared=None in owners.values())

    def _keep_or_close(self, worker: Worker, group: ToolGroup, is_shared: bool) -> None:
        if is_shared:
            most = self._settings.max_concurrent
            self._shared[group] = SharedRunner(self._starter, group, worker, most)
        else:
            self._starter.close_host(worker)

    async def _run(self, episode: _EpisodeTools, call: ToolCall) -> str:
        """Run one call and return its result as text.

        A tool's failure is an observation too: the model may have caused it, and can try again.
        """
        began = time.monotonic()
        result = await self._result_of(episode, call)
        self.answered_at = time.monotonic()
        has_failed = result.status is not ToolStatus.ANSWERED
        amounts = (1, has_failed, self.answered_at - began)
        for keys in filter(None, {self._figures_of(None), self._figures_of(call.name)}):
            for key, amount in zip(keys, amounts, strict=True):
                episode.figures[key] += amount
        return f"Error: {result.text}" if has_failed else result.text

    async def _result_of(self, episode: _EpisodeTools, call: ToolCall) -> ToolResult:
        if call.name is None:
            return ToolResult(call.advice, ToolStatus.FAILED)
        if (group := self._groups.get(call.name)) is None:
            known = ", ".join(self._groups)
            text = f"LookupError: there is no tool {call.name}, only {known}"
            return ToolResult(text, ToolStatus.FAILED)
        in_order = contextlib.nullcontext() if group in self._shared else episode.locks[group]
        async with in_order, self._slots:
            try:
                runner = self._runner_for(episode, group)
                result = await asyncio.wrap_future(runner.submit(call.name, call.arguments))
            except ToolsUnavailable:
                raise
            except Exception as error:  # No worker can start, or can import the tools.
                self._failure = self._failure or error
                raise
        if result.status is ToolStatus.UNAVAILABLE:
            raise ToolsUnavailable(f"The tools of {group.label} cannot be used. {result.text}")
        return result

    def _runner_for(self, episode: _EpisodeTools, group: ToolGroup) -> SharedRunner | EpisodeRunner:
        if episode.has_ended:
            raise ToolsUnavailable("A tool was called after the end of its episode.")
        if group not in self._shared and group not in episode.runners:
            episode.runners[group] = EpisodeRunner(self._starter, group, episode.row)
        return self._shared.get(group) or episode.runners[group]

    def _figures_of(self, name: str | None) -> tuple[str, ...]:
        """Return the names of one tool's metrics if it has any, or with None those of all tools."""
        if name is None:
            return FIGURES
        has_own = name in self._groups and len(self._groups) <= MOST_TOOLS_BY_NAME
        return tuple(f"{figure}/{name}" for figure in FIGURES if has_own)
