"""This module describes the tools of `env.tools` and `env.mcp` to the model."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from asyncrl.config.env import EnvSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.tools.python import tools_in
from asyncrl.tasks.tools.servers import schemas_of
from asyncrl.tasks.tools.starter import opening_s


def tool_schemas(settings: EnvSettings) -> list[dict[str, Any]]:
    """Describe all tools in the JSON form that chat templates take."""
    described = [
        (entry, _describe(name, function))
        for entry in settings.tools
        for name, function in tools_in(entry).items()
    ]
    for server in settings.mcp:
        described += [(server.label, each) for each in schemas_of(server, opening_s(settings))]
    origins: dict[str, str] = {}
    for origin, schema in described:
        if (name := schema["name"]) in origins:
            raise ConfigError(
                f"env.tools and env.mcp must give each tool a name of its own, but {name!r} comes "
                f"from {origins[name]} and from {origin}."
            )
        origins[name] = origin
    return [{"type": "function", "function": schema} for _, schema in described]


def _describe(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)["function"]
    except Exception:  # transformers wants a type and a description of every parameter
        try:
            parameters = TypeAdapter(function).json_schema()  # type: ignore[arg-type]
        except Exception as error:
            raise ConfigError(f"env.tools: cannot describe {name}: {error}") from None
        schema = {"description": inspect.getdoc(function) or name, "parameters": parameters}
    return {"name": name} | schema | {"name": name}
