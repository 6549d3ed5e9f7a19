"""This module finds out which tools the servers of `env.mcp` offer, without importing the SDK."""

import contextlib
import functools
import importlib.util
import json
import os
import shlex
from operator import methodcaller
from pathlib import Path
from typing import Any

from asyncrl.config.env import McpServer
from asyncrl.errors import ConfigError
from asyncrl.tasks.tools.host import ToolHost, load_host
from asyncrl.tasks.workers.process import Worker

LOAD_S = 600  # A worker may take this long to import the SDK.


def resolve_servers(servers: list[McpServer]) -> None:
    """Fix each command's folder, so that its paths mean the same from any directory."""
    for server in servers:
        if server.command:
            server.cwd = str(Path(server.cwd or ".").expanduser().absolute())


def host_for(server: McpServer) -> ToolHost:
    from asyncrl.tasks.tools.mcp_host import McpHost

    return McpHost(server)


def schemas_of(server: McpServer, timeout_s: float) -> list[dict[str, Any]]:
    """List a server's tools. A process asks only once, unless a file in the command is edited."""
    paths = [os.path.join(server.cwd or "", word) for word in shlex.split(server.command or "")]
    edits = tuple(os.path.getmtime(path) for path in paths if os.path.isfile(path))
    return json.loads(_ask_server(server.model_dump_json(), timeout_s, edits))


@functools.cache
def _ask_server(settings: str, timeout_s: float, edits: tuple[float, ...]) -> str:
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError("env.mcp needs asyncrl's mcp extra. Install it.")
    server = McpServer.model_validate_json(settings)
    load = functools.partial(load_host, functools.partial(host_for, server))
    with contextlib.closing(Worker()) as worker:
        listed = worker.load(load, {}, LOAD_S)
        for job in (methodcaller("open", None), methodcaller("schemas")):
            if listed.error is None:
                listed = worker.call(job, timeout_s, "env.timeout_s")
        if listed.error is not None:
            reason = listed.error.strip().rpartition("\n")[2].split("ToolsUnavailable: ")[-1]
            raise ConfigError(f"env.mcp: cannot list the tools of {server.label}: {reason}")
        worker.call(methodcaller("close"), timeout_s, "env.timeout_s")
    if not listed.value:
        raise ConfigError(f"env.mcp: {server.label} offers no tools.")
    return json.dumps(listed.value)
