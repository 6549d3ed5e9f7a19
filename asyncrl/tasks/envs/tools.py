"""In these episodes the model calls plain Python functions, until it answers without a call."""

import asyncio
import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from asyncrl.config.task import EnvSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.render import PROBE_TOOL, Renderer
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.envs.generate import Generate
from asyncrl.tasks.user_code import import_name
from asyncrl.tasks.workers.pool import Pool, PoolLimits
from asyncrl.tasks.workers.process import awaited_result

TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
BARE = re.compile(r'\{\s*"(name|type)"\s*:')
OTHER_FORMATS = re.compile(r"\[ARGS\]|to=functions")  # those of newer Mistral models and gpt-oss
MAX_RESULT_CHARACTERS = 2**20


@dataclass(frozen=True)
class ToolCall:
    name: str | None  # None if the call could not be read
    arguments: dict[str, Any]


def tool_schemas(names: list[str]) -> list[dict[str, Any]]:
    """Describe the functions of `env.tools` in the JSON form that chat templates take."""
    from transformers.utils import get_json_schema

    schemas = []
    for name, function in _load_tools(names).items():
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


def uses_tags(renderer: Renderer) -> bool:
    """Return whether calls are JSON in <tool_call> tags (Qwen, Hermes, ours) or bare (Llama 3)."""
    if renderer.knows_tools and re.search("<function=|<arg_key>", renderer.template):
        raise ConfigError("env.tools: this chat template's tool calls are XML, not JSON.")
    return not renderer.knows_tools or "<tool_call>" in renderer.template


def check_call_format(renderer: Renderer) -> None:
    """Raise `ConfigError` unless the calls that the template teaches can be read and answered."""
    tagged = uses_tags(renderer)
    if not renderer.knows_tools:
        return
    advice = "Set data.chat_template to one with JSON calls, as Qwen2.5 and Llama 3 have."
    probe = ToolCall(PROBE_TOOL["function"]["name"], {"place": "the probe's place"})
    written = []
    for arguments in (probe.arguments, json.dumps(probe.arguments)):  # templates want either
        function = {"name": probe.name, "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        with contextlib.suppress(Exception):
            written.append(renderer.as_history([{"role": "user", "content": "?"}, reply]))
    written = [text for text in written if str(probe.name) in text]
    is_misread = written and not any(probe in parse_calls(text, tagged) for text in written)
    if is_misread or OTHER_FORMATS.search(renderer.template):
        raise ConfigError(f"env.tools: this chat template's tool calls cannot be read. {advice}")
    try:
        renderer.between_turns([{"role": "tool", "content": "1"}], last_token=-1, limit=8)
    except Exception as error:
        raise ConfigError(
            f"env.tools: this chat template cannot render a tool's result: {error} {advice}"
        ) from None


def parse_calls(text: str, tagged: bool) -> list[ToolCall]:
    """Return the tool calls in one turn's text. `tagged` is what `uses_tags` returned."""
    text = text.rpartition("</think>")[2]  # a call that was only thought of is none
    if tagged:
        return [_read_call(content.strip())[0] for content in TAGGED.findall(text)]
    calls, place = [], 0
    while start := BARE.search(text, place):
        call, length = _read_call(text[start.start() :])
        calls += [call] if call.name else []
        place = start.start() + max(1, length)
    return calls


class ToolLoop:
    """A tool loop plays an episode by running the model's calls and replying with the results."""

    def __init__(self, settings: EnvSettings, renderer: Renderer, start_s: float) -> None:
        self._renderer = renderer
        self._tagged = uses_tags(renderer)
        self._max_turns = settings.max_turns
        # Tools run in processes, because the model chooses the arguments: 9**9**9 never returns.
        limits = PoolLimits(
            1, settings.max_concurrent, settings.timeout_s, "env.timeout_s", start_s
        )
        self.pool = Pool(functools.partial(_load_caller, settings.tools), limits, must_load=True)

    async def __call__(self, row: Row, generate: Generate) -> None:
        ids, turns = generate.prompt, 0
        while (turn := await generate(ids)).finish == "stop":
            calls = parse_calls(self._renderer.tokenizer.decode(turn.tokens), self._tagged)
            if not calls:
                return
            ids, turns = ids + turn.tokens, turns + 1
            if turns < self._max_turns:  # or nobody would read the results
                results = await asyncio.gather(*map(self._run, calls))
                ids += generate.reply(self._as_messages(results))

    async def _run(self, call: ToolCall) -> str:
        """Run one call and return its result as text.

        A tool's failure is an observation too: the model may have caused it, and can try again.
        """
        if call.name is None:
            return "Error: a tool call must be a JSON object with a name and arguments."
        outcome = await asyncio.wrap_future(self.pool.submit(call))
        if outcome.error is None:
            return outcome.value
        return "Error: " + outcome.error.strip().rpartition("\n")[2]

    def _as_messages(self, results: list[str]) -> list[dict[str, Any]]:
        if self._renderer.knows_tools:
            return [{"role": "tool", "content": result} for result in results]
        tagged = [f"<tool_response>\n{result}\n</tool_response>" for result in results]
        return [{"role": "user", "content": content} for content in tagged]


def _read_call(text: str) -> tuple[ToolCall, int]:
    """Return the call that the text starts with, and its length in characters."""
    with contextlib.suppress(ValueError, KeyError, AttributeError, RecursionError):
        found, length = json.JSONDecoder().raw_decode(text)
        arguments = found.get("arguments", found.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(found["name"], str) and isinstance(arguments, dict):
            return ToolCall(found["name"], arguments), length
    return ToolCall(None, {}), 0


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
