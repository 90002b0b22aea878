"""The official Python SDK as an agent of a lab's supervisor."""

from pathlib import Path

from mcp import StdioServerParameters
from mcp.types import CallToolResult, TextContent

from lab import BINARY, Lab

WAYS = ["http", "connect"]
# The client's `mode` for each era, and the revision that it must end up speaking.
ERAS = {"legacy": "2025-11-25", "auto": "2026-07-28"}


def bridge(lab: Lab, server: str = "", cwd: Path | None = None) -> StdioServerParameters:
    arguments = ["connect", server] if server else ["connect"]
    return StdioServerParameters(command=str(BINARY), args=arguments, env=lab.env, cwd=cwd or lab.dir)


def endpoint(lab: Lab, way: str, server: str = "") -> str | StdioServerParameters:
    return lab.url(server) if way == "http" else bridge(lab, server)


def text_of(result: CallToolResult) -> str:
    """Of a call that must have succeeded."""
    assert not result.is_error, result
    return "\n".join(block.text for block in result.content if isinstance(block, TextContent))
