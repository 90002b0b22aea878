"""Puts a supervisor into as many states as an upgrade can meet, and checks afterwards that each came through.

Each scene is a generator of three parts: it adds its servers to the config, it stages its state once the supervisor
runs, and it checks that state after the upgrade. The fixtures are captured from these scenes too.
"""

import fcntl
import grp
import json
import os
import shutil
import socket
import sys
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lab import SUITES, TIMEOUT, Json, alive, end, eventually, free_port
from mock_lab import MockLab
from raw_agents import LEGACY, MODERN, ConnectAgent, HttpAgent, SocketAgent, refusal_in, text_in

SECRET = "made-up-walnut-lantern"
MAX_MESSAGE = 512 << 10
UPDATED = "notifications/resources/updated"
# These results keep the catalogs of most servers, and so the fixtures, small.
SHORT_LISTS = {
    "tools/list": {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]},
    "prompts/list": {"prompts": []},
    "resources/list": {"resources": []},
}
# An instance with these settings stays as it is for longer than any test.
SLOW = {"stop_grace": "1h", "restart": {"backoff": "1h", "max_backoff": "1h"}}

Steps = Iterator[None]


class Host:
    def __init__(self, lab: MockLab, scenes: Sequence[Callable[["Host"], Steps]]) -> None:
        self.lab = lab
        self.agent_socket = lab.dir / "agents"
        group = grp.getgrgid(os.getgid()).gr_name
        self.servers: dict[str, Json] = {}
        self.tables: dict[str, Json] = {
            "gateway": {
                "socket": self.agent_socket,
                "users": group,
                "workspace_roots": [lab.dir],
                "max_message": f"{MAX_MESSAGE >> 10}KiB",
            },
            "control": {"socket": lab.dir / "operators", "operators": group},
            "fleet": {"max_servers": 64, "max_memory": "64GiB"},
            "defaults": {"keepalive": {"interval": "1h"}, "breaker": {"cooldown": "1h"}},
        }
        # Every host has this server, which `upgrade` calls.
        self.add("db", {"pinned": True})
        self.scenes = [scene(self) for scene in scenes]
        self.advance()
        lab.serve(self.servers, **self.tables)
        self.advance()

    def advance(self) -> None:
        for scene in self.scenes:
            next(scene)

    def add(self, name: str, settings: Json | None = None, **faults: object) -> None:
        self.servers[name] = self.lab.mock(name, results=SHORT_LISTS, **faults) | (settings or {})

    def agent(self, server: str, version: str = MODERN) -> HttpAgent:
        return HttpAgent(self.lab, version, f"/mcp/{server}")

    def begin(self, *arguments: str) -> None:
        """Runs a command that will not finish."""
        self.lab.spawn("commands", [self.lab.binary, *arguments])

    def upgrade(self, binary: Path, handover: Path) -> None:
        """Upgrades while a call is in flight and others arrive, and copies the handover."""
        lab = self.lab
        gate = lab.dir / "gate"
        gate.unlink(missing_ok=True)
        slow = self.agent("db")
        slow.begin("tools/call", name="wait", arguments={"gate": gate.name, "text": "slow"})
        late = SocketAgent(lab, self.agent_socket).greet("db")
        lab.install_recorder(binary, handover)
        upgrade = lab.spawn("upgrade", [binary, "upgrade", "--wait", "6s"])

        def is_held() -> bool:
            assert upgrade.poll() is None, lab.log("upgrade")
            late.begin("tools/call", name="echo", arguments={"text": "late"})
            time.sleep(0.5)
            return not unread_bytes(late) or not late.finish()

        eventually("a new call is held", is_held)
        gate.touch()
        assert upgrade.wait(TIMEOUT) == 0, lab.log("upgrade") + lab.log("serve")
        assert [text_in(slow.finish()), text_in(late.finish())] == ["slow", "late"]

    def check(self) -> None:
        # The last scenes have the states that expire soonest.
        for scene in reversed(self.scenes):
            assert list(scene) == []


def unread_bytes(agent: SocketAgent) -> int:
    return int.from_bytes(fcntl.ioctl(agent.stream, termios.FIONREAD, bytes(4)), sys.byteorder)


def links(host: Host) -> Steps:
    """Servers of both eras over every transport keep their processes, logs and secrets."""
    lab = host.lab
    lab.env["DB_KEY"] = SECRET
    host.servers["db"] = lab.mock("db", stderr="db is up\n") | {"env": {"KEY": "${DB_KEY}"}, "pinned": True}
    host.servers["modern"] = lab.mock("modern", "--modern")
    host.servers["http"], _ = lab.remote_mock("http", "/mcp", results=SHORT_LISTS)
    host.servers["http-modern"], _ = lab.remote_mock("http-modern", "/mcp", "--modern", results=SHORT_LISTS)
    host.servers["sse"], _ = lab.remote_mock("sse", "/sse", results=SHORT_LISTS)
    port = free_port()
    host.servers["ws"] = lab.mock("ws", f"--port={port}", results=SHORT_LISTS) | {"url": f"ws://127.0.0.1:{port}/ws"}
    yield
    names = ["db", "modern", "http", "http-modern", "sse", "ws"]
    agents = [host.agent(name, version) for name in names for version in (LEGACY, MODERN)]
    for agent in agents:
        assert agent.echo("before") == "before"
    for name in ("db", "modern"):
        lab.command("probe", name)
    assert agents[0].call("fail")["result"]["isError"]
    yield
    for agent in agents:
        assert agent.echo("after") == "after"
    assert [len(lab.pids(name)) for name in names] == [1] * len(names)
    assert [len(lab.seen(name, "initialize")) for name in ("db", "http")] == [1, 1]
    agents[0].call("emit", stderr=f"the key is {SECRET}\n")
    eventually("the log goes on", lambda: "the key is [redacted]" in lab.command("logs", "db"))
    assert "db is up" in lab.command("logs", "db")


def container(host: Host) -> Steps:
    lab = host.lab
    shutil.copy(SUITES / "../it/fixtures/docker", lab.dir / "bin/docker")
    (lab.dir / "bin/docker").chmod(0o700)
    lab.set_faults("boxed", results=SHORT_LISTS)
    program = [str(lab.dir / "bin/mock-server"), "--dir=${HOME}", "--name=boxed"]
    host.servers["boxed"] = {"command": "docker", "args": ["--root", "${HOME}", "run", *program]}
    yield
    agent = host.agent("boxed")
    assert agent.echo("before") == "before"
    yield
    assert agent.echo("after") == "after"
    (pid,) = lab.pids("boxed")
    lab.command("evict", "boxed")
    assert not alive(pid)


def scopes(host: Host) -> Steps:
    """Each workspace and each agent keeps its own instance."""
    lab = host.lab
    host.add("files", {"scope": "workspace"})
    host.add("private", {"scope": "client"})
    repository = lab.dir / "repository"
    (repository / ".git").mkdir(parents=True)
    yield
    agents = [
        ConnectAgent(lab, LEGACY, "files", "--as", "editor", cwd=repository),
        ConnectAgent(lab, LEGACY, "private", cwd=repository),
        HttpAgent(lab, LEGACY, f"/mcp/files?workspace={repository}&agent=reviewer"),
        HttpAgent(lab, LEGACY, "/mcp/private"),
        HttpAgent(lab, MODERN, "/mcp/private?agent=planner"),
    ]

    def pids() -> list[int]:
        return [json.loads(text_in(agent.call("whoami")))["pid"] for agent in agents]

    before = pids()
    outsider = ConnectAgent(lab, LEGACY, cwd=Path("/"))
    assert "result" in outsider.request("tools/list")
    yield
    assert pids() == before and len(set(before)) == 4
    assert text_in(outsider.call("db__echo", text="fleet")) == "fleet"


def breakers(host: Host) -> Steps:
    lab = host.lab
    counting = {"failures": 1, "count_tool_errors": True}
    host.add("open", {"breaker": counting})
    host.add("half-open", {"breaker": counting | {"cooldown": "100ms", "half_open_calls": 2}})
    host.add("per-tool", {"breaker": {"failures": 1, "per": "tool"}, "tools": {"hang": {"call_timeout": "100ms"}}})
    yield
    for name in ("open", "half-open"):
        host.agent(name).call("fail")
    assert refusal_in(host.agent("open").call("echo")) == "circuit_open"
    assert refusal_in(host.agent("per-tool").call("hang")) == "timeout"
    eventually("the cooldown ends", lambda: lab.server("half-open")["breaker"]["state"] == "half_open")
    assert host.agent("half-open").echo("trial") == "trial"
    yield
    assert refusal_in(host.agent("open").call("echo")) == "circuit_open"
    assert refusal_in(host.agent("per-tool").call("hang")) == "circuit_open"
    assert host.agent("per-tool").echo("another tool") == "another tool"
    assert lab.server("half-open")["breaker"]["state"] == "half_open"
    assert host.agent("half-open").echo("trial") == "trial"
    assert lab.server("half-open")["breaker"]["state"] == "closed"


def holds(host: Host) -> Steps:
    lab = host.lab
    for name in ("held", "drained"):
        host.add(name)
    yield
    for name in ("held", "drained"):
        lab.expect(name, "ready")
    lab.command("trip", "held", "--reason", "a migration", "--for", "1h")
    lab.command("trip", "db", "--tool", "crash")
    lab.command("drain", "drained")
    hold = lab.server("held")["breaker"]["hold"]
    yield
    assert hold.items() <= lab.server("held")["breaker"]["hold"].items()
    for server, tool in [("held", "echo"), ("db", "crash"), ("drained", "echo")]:
        assert refusal_in(host.agent(server).call(tool)) == "held"
    assert lab.server("drained")["state"] == "stopped"


def phases(host: Host) -> Steps:
    """Servers that are not ready stay as they were."""
    lab = host.lab
    host.add("lazy", {"start": "lazy"})
    host.add("disabled", {"enabled": False})
    host.add("starting", {"start_timeout": "1h"}, start_delay_ms=300_000)
    host.add("backoff", SLOW, exit_at_start=2, stderr="cannot open the index\n")
    host.add("failed", {"restart": {"attempts": 1, "max_backoff": "1h"}})
    host.servers["unreachable"] = {"url": f"http://127.0.0.1:{free_port()}/mcp", "restart": {"attempts": 1}}
    host.servers["locked"], _ = lab.remote_mock("locked", "/mcp", http_status=401)
    host.servers["limited"], _ = lab.remote_mock("limited", "/mcp", "--modern", results=SHORT_LISTS)
    host.servers["expired"], _ = lab.remote_mock("expired", "/mcp", "--modern", results=SHORT_LISTS)
    yield
    assert refusal_in(host.agent("failed").call("crash")) == "connection_lost"
    for name, status, reason in [("limited", 429, "rate_limited"), ("expired", 401, "needs_auth")]:
        assert host.agent(name).echo("before") == "before"
        lab.set_faults(name, http_status=status, http_headers={"retry-after": "600"})
        assert refusal_in(host.agent(name).call("echo")) == reason
    states = {"lazy": "stopped", "unreachable": "failed", "locked": "needs_auth"}
    states |= {name: name for name in ("disabled", "starting", "backoff", "failed")}
    for name, state in states.items():
        lab.expect(name, state)
    yield
    # A server that is caught starting is started again.
    lab.expect("starting", "starting")
    assert {name: lab.server(name)["state"] for name in states} == states
    assert "cannot open the index" in lab.server("backoff")["last_error"]
    lab.set_faults("limited")
    assert refusal_in(host.agent("limited").call("echo")) == "rate_limited"


def stopping(host: Host) -> Steps:
    """Servers that are slow to stop go on stopping, whatever is to follow."""
    lab = host.lab
    names = ["evicted", "restarted", "removed", "deserted"]
    for name in names:
        host.add(name, SLOW | {"scope": "client" if name == "deserted" else "shared"}, stubborn=True)
    yield
    leaver = ConnectAgent(lab, LEGACY, "deserted")
    assert leaver.echo("before") == "before"
    end(leaver.process)
    for name in names[:3]:
        lab.expect(name, "ready")
    host.begin("evict", "evicted")
    host.begin("restart", "restarted")
    del host.servers["removed"]
    lab.configure(host.servers, **host.tables)
    lab.command("reload")
    for name in names:
        lab.expect(name, "stopping")
    yield
    for name in names:
        assert lab.server(name)["state"] == "stopping" and len(lab.pids(name)) == 1


def keepalives(host: Host) -> Steps:
    lab = host.lab
    host.add("silent", {"keepalive": {"interval": "1s", "timeout": "1s", "misses": 10_000}})
    host.add("pingless", {"keepalive": {"interval": "1s", "timeout": "1s"}}, ignore=["ping"])
    yield
    lab.command("probe", "silent")
    lab.set_faults("silent", ignore=["*"])
    lab.expect("silent", "unresponsive")
    eventually("pingless is probed another way", lambda: lab.server("pingless")["keepalive"]["last_rtt_ms"] is not None)
    yield
    assert lab.server("silent")["keepalive"]["misses"] > 0
    lab.set_faults("silent")
    lab.expect("silent", "ready")


def alerts(host: Host) -> Steps:
    """An alert's command that is still running is left to finish."""
    lab = host.lab
    script = "cd; cat >>alerts; until [ -e alerted ]; do sleep 0.2; done; echo finished >>alerts"
    host.tables["alerts"] = {"command": ["sh", "-c", script]}
    host.add("alarming", {"restart": {"attempts": 1, "max_backoff": "1h"}})
    received = lab.dir / "alerts"
    received.touch()
    yield
    host.agent("alarming").call("crash")
    eventually("the alert's command runs", lambda: "alarming" in received.read_text())
    yield
    (lab.dir / "alerted").touch()
    eventually("the alert's command finishes", lambda: "finished" in received.read_text())


def subscriptions(host: Host) -> Steps:
    lab = host.lab
    yield
    note = "mock://db/note"
    streaming, away, stdio = host.agent("db", LEGACY), host.agent("db", LEGACY), ConnectAgent(lab, LEGACY, "db")
    for agent in (streaming, away, stdio):
        assert "result" in agent.request("tools/list")
        assert "result" in agent.request("logging/setLevel", level="warning")
        assert "result" in agent.request("resources/subscribe", uri=note)
    stream = streaming.open_stream()
    announcer = host.agent("db")
    announcer.call("announce", method=UPDATED, params={"uri": note, "when": "before"})
    stream.hear(UPDATED)
    stdio.hear(UPDATED)
    listener, extended = ConnectAgent(lab, MODERN, "db"), ConnectAgent(lab, MODERN, "modern")
    lists = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
    listener.begin("subscriptions/listen", notifications={"resourceSubscriptions": [note], **lists})
    extended.begin("subscriptions/listen", notifications={"example.com/weather": True})
    for agent in (listener, extended):
        agent.hear("notifications/subscriptions/acknowledged")
    yield
    assert away.open_stream().hear(UPDATED)["params"]["when"] == "before"
    # A notification stream ends cleanly at an upgrade, and the session opens another.
    list(stream.messages)
    stream = streaming.open_stream()
    announcer.call("announce", method=UPDATED, params={"uri": note, "when": "after"})
    for agent in (stream, stdio, listener):
        assert agent.hear(UPDATED)["params"]["when"] == "after"
    host.agent("modern").call("announce", method="example.com/weather")
    extended.hear("example.com/weather")


def tasks(host: Host) -> Steps:
    """A task stays its owner's."""
    lab = host.lab
    task = {"taskId": "t1", "status": "working", "pollIntervalMs": 1000, "ttl": 3_600_000}
    capabilities: Json = {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}}
    greeting = {"protocolVersion": LEGACY, "capabilities": capabilities, "serverInfo": {"name": "jobs", "version": "1"}}
    legacy = {"initialize": greeting, "tools/call": {"task": task}, "tasks/get": task}
    modern = {"tools/call": {"resultType": "task", "taskId": "t1"}, "tasks/get": task | {"status": "completed"}}
    host.servers["jobs"] = lab.mock("jobs", results=SHORT_LISTS | legacy)
    host.servers["jobs-modern"] = lab.mock("jobs-modern", "--modern", results=SHORT_LISTS | modern)
    yield
    owner, stranger, poller = host.agent("jobs", LEGACY), host.agent("jobs", LEGACY), host.agent("jobs-modern")
    assert owner.request("tools/call", name="echo", task={}, _meta={"progressToken": "mine"})["result"]["task"]
    assert poller.call("echo")["result"]["taskId"] == "t1"
    assert poller.request("tasks/get", taskId="t1")["result"]["status"] == "completed"
    yield
    assert owner.request("tasks/get", taskId="t1")["result"]["status"] == "working"
    assert "error" in stranger.request("tasks/get", taskId="t1")
    assert poller.request("tasks/get", taskId="t1")["result"]["status"] == "completed"
    assert len(lab.pids("jobs")) == 1


def eviction_behind_task(host: Host) -> Steps:
    """An unfinished task still keeps its server running while an eviction waits for it."""
    scene = tasks(host)
    yield next(scene)
    next(scene)
    host.begin("evict", "jobs")
    eventually("the eviction waits", lambda: "evict" in str(host.lab.server("jobs")).lower())
    yield
    assert list(scene) == []


def questions(host: Host) -> Steps:
    """A modern agent that was away with a modern server's question can still answer it."""
    yield
    agent = host.agent("modern")
    asked = agent.call("ask")["result"]
    assert asked["resultType"] == "input_required"
    yield
    answers = {key: {"action": "decline"} for key in asked["inputRequests"]}
    reply = agent.request("tools/call", name="ask", inputResponses=answers, requestState=asked["requestState"])
    assert "decline" in text_in(reply)


def unfinished_output(host: Host) -> Steps:
    """What an agent or a server has not yet read is still delivered."""
    lab = host.lab
    host.add("clogged", {"call_timeout": "500ms"})
    yield
    lab.expect("clogged", "ready")
    lab.set_faults("clogged", results=SHORT_LISTS, stop_reading=True)
    writer = host.agent("clogged")
    assert writer.echo("the last that it reads")
    # A pipe holds 64 KiB.
    assert refusal_in(writer.call("echo", text="x" * (65 << 10))) == "timeout"

    # The reply is only a little larger than what the socket holds, so that the handover stays small.
    reader = SocketAgent(lab, host.agent_socket).greet("db")
    reader.begin("tools/call", name="big", arguments={"bytes": MAX_MESSAGE - 1000})
    eventually("the reply begins", lambda: unread_bytes(reader))
    time.sleep(0.3)
    size = unread_bytes(reader) + 100
    reader.finish()
    reader.begin("tools/call", name="big", arguments={"bytes": size})
    yield
    assert len(text_in(reader.finish())) == size
    lab.set_faults("clogged")
    eventually("the server reads the whole request", lambda: len(lab.seen("clogged", "tools/call")) == 2)


def unfinished_input(host: Host) -> Steps:
    """Half-sent requests and broken streams go on. They last only 30 s, so this scene comes last."""
    lab = host.lab
    yield
    halves = []
    for agent, cut in [(host.agent("db", LEGACY), 20), (host.agent("db"), -20), (ConnectAgent(lab, LEGACY, "db"), 30)]:
        request = agent.compose("tools/call", name="echo", arguments={"text": "whole"})
        agent.stream.sendall(request[:cut])
        halves.append((agent, request[cut:]))
    oversized = SocketAgent(lab, host.agent_socket).greet("db")
    request = oversized.compose("tools/call", name="echo", arguments={"text": "x" * (MAX_MESSAGE + 1000)})
    oversized.stream.sendall(request[:-20])
    newcomer = SocketAgent(lab, host.agent_socket)

    broken = host.agent("db", LEGACY)
    arguments = {"gate": "resumable", "text": "resumed"}
    broken.begin("tools/call", name="wait", arguments=arguments, _meta={"progressToken": 1})
    broken.hear("notifications/progress")
    broken.stream.shutdown(socket.SHUT_RDWR)
    (lab.dir / "resumable").touch()
    yield
    for agent, rest in halves:
        agent.stream.sendall(rest)
        assert text_in(agent.finish()) == "whole"
    oversized.stream.sendall(request[-20:])
    refusal = oversized.finish()
    assert "error" in refusal and refusal["id"] == oversized.last_id
    assert newcomer.greet("db").echo("hello") == "hello"
    assert text_in(broken.open_stream(after=broken.last_event_id).finish()) == "resumed"


def full_fleet(host: Host) -> Steps:
    """In a fleet with no room, one server has been evicted for another, and one waits for a slot."""
    lab = host.lab
    host.tables["fleet"] |= {"max_servers": 2, "queue_timeout": "1h"}
    host.add("first", {"start": "lazy"})
    host.add("second", SLOW | {"start": "lazy"}, stubborn=True)
    yield
    for name in ("first", "second"):
        assert host.agent(name).echo("before") == "before"
    host.begin("evict", "second")
    lab.expect("second", "stopping")
    # A call that waited for the slot would hold up the upgrade, so a reload asks for it.
    host.add("waiting", {"start": "eager"})
    lab.configure(host.servers, **host.tables)
    lab.command("reload")
    lab.expect("waiting", "queued")
    yield
    assert [lab.server(name)["state"] for name in ("first", "second", "waiting")] == ["stopped", "stopping", "queued"]
    assert host.agent("first").request("tools/list")["result"]["tools"][0]["name"] == "echo"
    assert len(lab.pids("first")) == 1


# Each of these is one supervisor, and gives its name to a fixture.
HOSTS = {
    "agents": [links, container, scopes, subscriptions, tasks, questions, unfinished_output, unfinished_input],
    "troubles": [breakers, holds, phases, stopping, keepalives],
    "full-fleet": [full_fleet],
    "alerts": [alerts],
    "draining": [eviction_behind_task],
}
