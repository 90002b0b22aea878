"""The official clients, of both eras and by both ways in, reach real servers on all four transports."""

import json
import subprocess

import pytest
from mcp import Client
from mcp.client.session import ClientRequestContext
from mcp.types import ElicitRequestParams, ElicitResult, TextContent, TextResourceContents

from agents import ERAS, WAYS, endpoint, text_of
from lab import CACHE, NODE_BIN, NODE_PROJECT, PROGRAMS, PYTHON_BIN, TIMEOUT, Lab, eventually, free_port, listening

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("way", WAYS), pytest.mark.parametrize("mode", ERAS)]

EVERYTHING = NODE_BIN / "mcp-server-everything"
TRANSPORTS = ["stdio", "http", "sse", "websocket"]
GREETING = 'naïve "text"\nwith 二 lines'
# A call for each server of the fleet, and a part of its answer.
CALLS = {
    **{name: ("echo", {"message": GREETING}, GREETING) for name in TRANSPORTS},
    "modern": ("get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
}


@pytest.fixture(scope="module")
def fleet(module_lab: Lab) -> Lab:
    """Each server is named for its transport, which the supervisor has to detect."""
    lab, (http, sse, ws) = module_lab, [free_port() for _ in range(3)]
    on_loopback = f"--require {json.dumps(str(PROGRAMS / 'loopback.cjs'))}"
    lab.spawn("http", [EVERYTHING, "streamableHttp"], PORT=str(http), NODE_OPTIONS=on_loopback)
    lab.spawn("sse", [EVERYTHING, "sse"], PORT=str(sse), NODE_OPTIONS=on_loopback)
    eventually("the remote servers listen", lambda: listening(http) and listening(sse))
    websocket = {"command": CACHE / "legacy/bin/python", "args": [PROGRAMS / "websocket_server.py", str(ws)]}
    lab.serve(
        {
            "stdio": {"command": EVERYTHING},
            "http": {"url": f"http://127.0.0.1:{http}/mcp"},
            "sse": {"url": f"http://127.0.0.1:{sse}/sse"},
            "websocket": {**websocket, "url": f"ws://127.0.0.1:{ws}/"},
            "modern": {"command": PYTHON_BIN / "mcp-server-time", "protocol": "modern"},
        },
        fleet={"max_servers": 8},
    )
    eventually("all are ready", lambda: all(row["state"] == "ready" for row in lab.status()["servers"]))
    assert [lab.server(name)["transport"] for name in TRANSPORTS] == TRANSPORTS
    assert lab.server("modern")["protocol"] == "2026-07-28"
    return lab


@pytest.mark.parametrize("name", CALLS)
async def test_python_lists_and_calls_one_server(fleet: Lab, way: str, mode: str, name: str) -> None:
    tool, arguments, expected = CALLS[name]
    async with Client(endpoint(fleet, way, name), mode=mode) as client:
        assert client.protocol_version == ERAS[mode]
        assert tool in [listed.name for listed in (await client.list_tools()).tools]
        assert expected in text_of(await client.call_tool(tool, arguments))


@pytest.mark.parametrize("name", ["stdio", "http", "sse"])
async def test_python_gets_prompts_resources_progress_and_questions(fleet: Lab, way: str, mode: str, name: str) -> None:
    steps: list[float] = []

    async def on_progress(progress: float, total: float | None, message: str | None) -> None:
        steps.append(progress)

    async def on_question(context: ClientRequestContext, params: ElicitRequestParams) -> ElicitResult:
        return ElicitResult(action="accept", content={"name": "Suite Agent"})

    async with Client(endpoint(fleet, way, name), mode=mode, elicitation_callback=on_question) as client:
        message = (await client.get_prompt("args-prompt", {"city": "Lisbon"})).messages[0].content
        assert isinstance(message, TextContent) and "Lisbon" in message.text

        contents = (await client.read_resource((await client.list_resources()).resources[0].uri)).contents[0]
        assert isinstance(contents, TextResourceContents) and contents.text

        slow = {"duration": 0.6, "steps": 3}
        text_of(await client.call_tool("trigger-long-running-operation", slow, progress_callback=on_progress))
        # The SDK may hand over the result before the last step's callback has run.
        assert steps[:2] == [1, 2]

        assert "Suite Agent" in text_of(await client.call_tool("trigger-elicitation-request"))


def test_typescript_calls_every_server_through_the_fleets_endpoint(fleet: Lab, way: str, mode: str) -> None:
    server = endpoint(fleet, way)
    calls = [{"name": f"{name}__{tool}", "arguments": arguments} for name, (tool, arguments, _) in CALLS.items()]
    plan = {
        "server": server if isinstance(server, str) else server.model_dump(include={"command", "args", "env"}),
        "mode": mode,
        "calls": calls,
    }
    argv = ["node", str(PROGRAMS / "typescript_client.cjs"), json.dumps(plan)]
    env = fleet.env | {"NODE_PATH": str(NODE_PROJECT / "node_modules")}
    seen = json.loads(subprocess.run(argv, env=env, stdout=subprocess.PIPE, timeout=TIMEOUT, check=True).stdout)

    assert seen["revision"] == ERAS[mode]
    assert all(call["name"] in seen["tools"] for call in calls)
    for result, (_, _, expected) in zip(seen["results"], CALLS.values(), strict=True):
        assert not result.get("isError") and expected in result["content"][0]["text"]
