"""These settings make episodes of several turns, with an environment, an agent or tools."""

import os
import shlex
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import JsonValue, model_validator

from asyncrl.config.section import Section, setting


class McpServer(Section):
    """This is one entry of `env.mcp`. An entry that is only text is a URL or a command."""

    url: str | None = setting(
        None,
        "URL",
        "The server answers streamable HTTP at this URL. If unset, a command starts it.",
    )
    command: str | None = setting(
        None,
        "command",
        "This command starts the server, without a shell, and asyncrl talks to it through "
        "its standard input and output. A first word that ends in `.py` runs in asyncrl's Python. "
        "If unset, the server is at a URL.",
    )
    cwd: str | None = setting(
        None,
        "path",
        "The command runs in this folder. If unset, it runs in the working directory from which "
        "the run was started.",
    )
    api_key_env: str | None = setting(
        None,
        "name",
        "This environment variable holds a key, which the URL gets as a bearer token. "
        "If unset, no key is sent.",
    )
    stateless: bool = setting(
        False,
        "switch",
        "If true, episodes take turns with the same sessions. Otherwise each episode gets a "
        "session of its own, and with a command also a server of its own.",
    )

    @property
    def label(self) -> str:
        """This names the server without the parts of its URL or command that may hold a secret."""
        if self.url:
            parts = urlsplit(self.url)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        program, *arguments = shlex.split(self.command or "")
        scripts = [word for word in arguments[:1] if word.endswith((".py", ".js"))]
        return " ".join(map(os.path.basename, [program, *scripts]))

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return {"url" if "://" in value.partition(" ")[0] else "command": value}

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.url) == bool(words := shlex.split(self.command or "")):
            raise ValueError("a server needs either a url or a command")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("a server's url must start with http:// or https://")
        if self.url and not urlsplit(self.url).hostname:
            raise ValueError("a server's url must name a host")
        if words and "=" in words[0]:
            raise ValueError("a command has no shell, so export its variables before the run")
        if self.cwd if self.url else self.api_key_env:
            raise ValueError("cwd is only for a command, and api_key_env only for a url")
        return self


class EnvSettings(Section):
    fn: str | None = setting(
        None,
        "file.py:name",
        "The environment is a class with `reset` and `step` methods, or a function `async def "
        "f(row, generate)` that drives the episode itself. If unset, and without an agent or "
        "tools, each response is a single turn.",
    )
    agent: str | None = setting(
        None,
        "file.py:function",
        "The agent is called as `await agent(row, base_url, api_key)`, and talks to the model "
        "through OpenAI's chat completions at that URL. What it returns is the `env` reward. "
        "If unset, no agent runs.",
    )
    args: dict[str, JsonValue] = setting(
        {}, "mapping", "These keyword arguments are passed to `env.fn` or `env.agent`."
    )
    tools: list[str] = setting(
        [],
        "file.py:name",
        "The model may call these Python functions as tools. An entry may also name a class: its "
        "public methods are tools, and each episode gets an instance of its own.",
    )
    mcp: list[McpServer] = setting(
        [],
        "list",
        "The model may call the tools of these MCP servers. Each entry is a URL, a command, or a "
        "mapping with further keys.",
    )
    max_turns: int = setting(
        8,
        "turns",
        "An episode ends after the model has taken this many turns, in all of its sequences "
        "together. Each of an agent's completions is a turn.",
        ge=1,
    )
    max_concurrent: int = setting(
        8,
        "calls",
        "Each replica runs at most this many tool calls, or calls of an environment's `reset` and "
        "`step`, at once.",
        ge=1,
    )
    timeout_s: float = setting(
        60.0,
        "seconds",
        "A tool call, or an environment's work between two turns, may take this long. The model "
        "sees a tool's timeout as an observation, and an environment's timeout sets the group "
        "aside.",
        gt=0,
    )
    max_observation_tokens: int = setting(
        1024,
        "tokens",
        "An observation from a tool or an environment is truncated to this many tokens.",
        ge=1,
    )

    @property
    def driver(self) -> str | None:
        """This is the user's code that drives an episode, and that may give its reward."""
        return self.fn or self.agent

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.mcp)

    @property
    def has_episodes(self) -> bool:
        return self.driver is not None or self.has_tools

    @model_validator(mode="after")
    def _has_one_driver(self) -> Self:
        if self.fn and self.agent:
            raise ValueError("set fn or agent, not both")
        if self.agent and self.has_tools:
            raise ValueError("an agent sends its own tools with each request, so set no others")
        if self.args and not self.driver:
            raise ValueError("args are for fn or agent, and neither is set")
        return self
