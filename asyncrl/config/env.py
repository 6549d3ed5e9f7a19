"""These settings make episodes of several turns, with an environment, an agent or tools."""

from typing import Self

from pydantic import JsonValue, model_validator

from asyncrl.config.section import Section, setting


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
        "file.py:function",
        "The model may call these Python functions as tools.",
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
        return bool(self.tools)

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
