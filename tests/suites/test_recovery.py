"""Real servers are killed and then frozen, and calls work again with no operator."""

import signal
import time

import anyio
import pytest
from mcp import Client

from agents import WAYS, endpoint, text_of
from lab import NODE_BIN, PYTHON_BIN, TIMEOUT, Json, Lab, alive, signal_descendant

pytestmark = pytest.mark.anyio

# A command, a call, and a part of its answer.
SERVERS = {
    "time": (PYTHON_BIN / "mcp-server-time", "get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
    "everything": (NODE_BIN / "mcp-server-everything", "echo", {"message": "still here"}, "still here"),
}
BRISK = {
    "call_timeout": "5s",
    "stop_grace": "500ms",
    "breaker": {"cooldown": "2s"},
    "keepalive": {"interval": "1s", "timeout": "2s", "misses": 2},
}


async def first_success(client: Client, tool: str, arguments: Json) -> str:
    """Calls until it works. Until then, every failure must be one of ours that says why."""
    deadline = time.monotonic() + TIMEOUT
    while (result := await client.call_tool(tool, arguments)).is_error:
        assert result.meta and result.meta["mcpwarden/error"]["reason"], result
        assert time.monotonic() < deadline, result
        await anyio.sleep(0.25)
    return text_of(result)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", SERVERS)
async def test_calls_work_again_after_a_kill_and_after_a_freeze(lab: Lab, name: str, way: str) -> None:
    command, tool, arguments, expected = SERVERS[name]
    lab.serve({name: {"command": command, **BRISK}})

    async with Client(endpoint(lab, way, name)) as client:
        assert expected in await first_success(client, tool, arguments)
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            before = lab.server(name)
            signal_descendant(lab.supervisor.pid, before["pid"], fault)

            assert expected in await first_success(client, tool, arguments)
            assert not alive(before["pid"])
            after = lab.server(name)
            assert after["pid"] != before["pid"] and after["restarts"] > before["restarts"]

    assert lab.events(server=name, kind="keepalive_missed")
    assert lab.status()["pid"] == lab.supervisor.pid
