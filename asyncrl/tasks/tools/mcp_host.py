"""This host holds one session with an MCP server. Only workers import this module and the SDK.

A server that the session starts is a descendant of the worker, and so it ends with the worker.
"""

import contextlib
import functools
import json
import os
import shlex
import sys
from typing import Any

import httpx2
import mcp
from anyio.from_thread import start_blocking_portal
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from asyncrl.config.env import McpServer
from asyncrl.tasks.tools.host import MAX_RESULT_CHARACTERS, ToolResult, ToolStatus, ToolsUnavailable
from asyncrl.tasks.url_secrets import hide_secrets

BAD_REQUEST = 400  # The model's arguments can cause this status, but no higher one.


class McpHost:
    """The SDK runs on a thread of its own here, so that it answers the server between calls too."""

    def __init__(self, server: McpServer) -> None:
        self._server, self._stack = server, contextlib.ExitStack()
        self._key = os.environ.get(server.api_key_env or "", "").strip()
        self._status = 0  # This is the HTTP status of the latest request.

    def open(self, row: Any) -> None:
        if self._server.api_key_env and not self._key:
            raise ToolsUnavailable(f"The variable {self._server.api_key_env} is not set.")
        self._portal = self._stack.enter_context(start_blocking_portal())
        try:
            # Checking a result against its schema would cost each session a listing of the tools.
            client = mcp.Client(self._transport(), validate_tool_results=False)
            self._client = self._stack.enter_context(
                self._portal.wrap_async_context_manager(client)
            )
        except Exception as error:
            raise ToolsUnavailable(self._explain(error)) from None

    def schemas(self) -> list[dict[str, Any]]:
        """Return the name, the description and the parameters of each of the server's tools."""
        tools: list[types.Tool] = []
        cursor = None
        while True:
            try:
                page = self._portal.call(functools.partial(self._client.list_tools, cursor=cursor))
            except Exception as error:
                raise ToolsUnavailable(self._explain(error)) from None
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        return [
            {"name": x.name, "description": x.description or x.name, "parameters": x.input_schema}
            for x in sorted(tools, key=lambda tool: tool.name)  # A resumed run needs one order.
        ]

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        # The SDK cannot send a lone surrogate, and would take that for a broken connection.
        arguments = json.loads(json.dumps(arguments, ensure_ascii=False).encode(errors="replace"))
        self._status = 0
        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except Exception as error:
            return ToolResult(self._explain(error), self._status_after(error))
        parts = [_as_text(block) for block in result.content]
        has_text = any(isinstance(block, types.TextContent) for block in result.content)
        if result.structured_content is not None and not has_text:
            parts.append(json.dumps(result.structured_content, ensure_ascii=False))
        text = "\n".join(parts)[:MAX_RESULT_CHARACTERS]
        if result.is_error:
            return ToolResult(self._without_secrets(text), ToolStatus.FAILED)
        return ToolResult(text)

    def close(self) -> None:
        self._stack.close()

    def _transport(self) -> Any:
        if not self._server.url:
            words = shlex.split(self._server.command or "")
            program, *arguments = [sys.executable, *words] if words[0].endswith(".py") else words
            return mcp.StdioServerParameters(
                command=program, args=arguments, env=dict(os.environ), cwd=self._server.cwd
            )
        http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,  # The worker is killed at its deadline.
            event_hooks={"response": [self._note_status]},
        )
        return streamable_http_client(
            self._server.url,
            http_client=http,
            max_sse_event_size=None,  # A long result is cut later, like any other.
            keep_open_on_network_error=True,
        )

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code

    def _status_after(self, error: Exception) -> ToolStatus:
        is_closed = isinstance(error, mcp.ConnectionClosedError)
        if self._server.url and (is_closed or self._status > BAD_REQUEST):
            return ToolStatus.UNAVAILABLE
        return ToolStatus.LOST if is_closed else ToolStatus.FAILED

    def _explain(self, error: BaseException) -> str:
        """Describe an error in one line."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = " ".join(str(error).split()).removesuffix(".") or type(error).__name__
        status = f" (HTTP {self._status})" if self._status >= BAD_REQUEST else ""
        return self._without_secrets(f"{text}{status}.")

    def _without_secrets(self, text: str) -> str:
        return hide_secrets(text, self._server.url or "", [self._key])


def _as_text(block: types.ContentBlock) -> str:
    """Return a block's text. A block of another kind is named, since observations are text."""
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[The result links to {block.uri}.]"
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextResourceContents):
        return content.text
    return f"[The result has {content.mime_type or 'binary'} data, which cannot be shown.]"
