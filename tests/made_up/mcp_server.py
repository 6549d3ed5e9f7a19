"""This MCP server has state. It uses stdio, or HTTP on the socket that its argument names."""

import os
import socket
import sys
import time

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server, numbers = MCPServer("counter", log_level="ERROR"), []


@server.tool()
def add(n: int) -> str:
    """Add a number to the total."""
    if n < 0:
        raise ToolError("The number is negative.")
    numbers.append(n)
    return f"The total is {sum(numbers)}."


@server.tool()
def draw() -> list:
    return ["A dot:", Image(data=b"dot", format="png")]


@server.tool()
def act(how: str) -> str:
    if how == "crash":
        os._exit(1)
    time.sleep(600 if how == "hang" else 0)
    return str(os.getpid())


async def with_key(scope, receive, send):
    """Refuse a request without the key, and every request once the total has reached 503."""
    status = 503 if sum(numbers) == 503 else 200
    if scope["type"] == "http" and (b"authorization", b"Bearer sesame") not in scope["headers"]:
        status = 401
    answer = app if status == 200 or scope["type"] != "http" else Response(status_code=status)
    await answer(scope, receive, send)


if __name__ == "__main__" and len(sys.argv) == 1:
    server.run()
elif __name__ == "__main__":
    app, listener = server.streamable_http_app(), socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(with_key, log_level="error")).run([listener])
