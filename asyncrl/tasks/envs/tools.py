"""This module describes the tools of `env.tools` to the model, and runs its calls of them."""

import asyncio
import contextlib
import functools
import inspect
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from pydantic import TypeAdapter

from asyncrl.config.env import EnvSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.envs.dialect import ToolCall
from asyncrl.tasks.envs.episode import RunTool
from asyncrl.tasks.user_code import import_name
from asyncrl.tasks.workers.pool import Pool, PoolLimits
from asyncrl.tasks.workers.process import awaited_result

MAX_RESULT_CHARACTERS = 2**20


def tool_schemas(settings: EnvSettings) -> list[dict[str, Any]]:
    """Describe the functions of `env.tools` in the JSON form that chat templates take."""
    from transformers.utils import get_json_schema

    schemas = []
    for name, function in _load_tools(settings.tools).items():
        try:
            schema = get_json_schema(function)["function"]
        except Exception:  # transformers wants a type and a description of every parameter
            try:
                parameters = TypeAdapter(function).json_schema()  # type: ignore[arg-type]
            except Exception as error:
                raise ConfigError(f"env.tools: cannot describe {name}: {error}") from None
            schema = {"description": inspect.getdoc(function) or name, "parameters": parameters}
        schemas.append({"type": "function", "function": {"name": name} | schema | {"name": name}})
    return schemas


class Toolbox:
    """A toolbox runs the tools of all episodes of one replica."""

    def __init__(self, settings: EnvSettings, start_s: float) -> None:
        # Tools run in processes, because the model chooses the arguments: 9**9**9 never returns.
        limits = PoolLimits(
            1, settings.max_concurrent, settings.timeout_s, "env.timeout_s", start_s
        )
        self._pool = Pool(functools.partial(_load_caller, settings.tools), limits, must_load=True)

    @property
    def failure(self) -> BaseException | None:
        """This is set when no tool can be run any more, which is no fault of the model."""
        return self._pool.failure

    @contextlib.asynccontextmanager
    async def for_episode(self, row: Row, figures: dict[str, float]) -> AsyncIterator[RunTool]:
        """Give an episode its tools. They add their metrics to `figures`, which start at 0."""
        yield self._run

    def close(self) -> None:
        self._pool.close()

    async def _run(self, call: ToolCall) -> str:
        """Run one call and return its result as text.

        A tool's failure is an observation too: the model may have caused it, and can try again.
        """
        if call.name is None:
            return "Error: a tool call must be a JSON object with a name and arguments."
        outcome = await asyncio.wrap_future(self._pool.submit(call))
        if outcome.error is None:
            return outcome.value
        return "Error: " + outcome.error.strip().rpartition("\n")[2]


def _load_tools(names: list[str]) -> dict[str, Callable[..., Any]]:
    tools = {name.rpartition(":")[2]: import_name("env.tools", name) for name in names}
    if len(tools) < len(names):
        raise ConfigError("env.tools has two functions of one name.")
    return tools


def _load_caller(names: list[str]) -> Callable[[ToolCall], str]:
    tools = _load_tools(names)

    def call(asked: ToolCall) -> str:
        if asked.name not in tools:
            raise LookupError(f"there is no tool {asked.name}, only {', '.join(tools)}")
        result = awaited_result(tools[asked.name](**asked.arguments))
        if not isinstance(result, str):
            result = json.dumps(result, ensure_ascii=False, default=str)
        return result[:MAX_RESULT_CHARACTERS]

    return call
