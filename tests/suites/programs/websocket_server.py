"""The Python SDK's own WebSocket transport, on the loopback port that is its argument."""

import sys

import uvicorn
from mcp.server.fastmcp import FastMCP
from mcp.server.websocket import websocket_server
from starlette.types import Receive, Scope, Send

tools = FastMCP("websocket")


@tools.tool()
def echo(message: str) -> str:
    return f"Echo: {message}"


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    server = tools._mcp_server
    async with websocket_server(scope, receive, send) as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


uvicorn.run(application, host="127.0.0.1", port=int(sys.argv[1]), lifespan="off", log_level="warning")
