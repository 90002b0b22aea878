"""The first release upgrades to this build, and the two work together.

Run it with `tests/suites/run test_released.py`. It needs tmux. The first run builds commit d7f3a66 from git, and keeps
the binary in target/released. In a shallow clone, first run `git fetch --unshallow`, or set MCPWARDEN_RELEASED_BINARY
to a binary of that commit.
"""

import itertools
import json
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from busy_host import HOSTS, Host
from lab import BINARY, eventually, free_port
from mock_lab import MockLab
from raw_agents import LEGACY, MODERN, Agent, ConnectAgent, HttpAgent, refusal_in, text_in
from released import released_binary
from terminal import Terminal


@pytest.fixture(scope="session")
def released() -> Path:
    binary = released_binary()
    assert binary.read_bytes() != BINARY.read_bytes(), "the released binary is this build"
    return binary


@contextmanager
def lab_of(binary: Path) -> Iterator[MockLab]:
    # A socket's path must be short, and pytest's folders are not.
    with TemporaryDirectory() as folder, closing(MockLab(Path(folder).resolve(), binary)) as lab:
        yield lab


@pytest.fixture
def old_lab(released: Path) -> Iterator[MockLab]:
    with lab_of(released) as lab:
        yield lab


@pytest.fixture(params=["old-client", "old-supervisor"])
def crossed(request: pytest.FixtureRequest, released: Path) -> Iterator[tuple[MockLab, Path]]:
    """A running supervisor of one build, and the binary of the other."""
    supervisor, client = (BINARY, released) if request.param == "old-client" else (released, BINARY)
    with lab_of(supervisor) as lab:
        servers = {"db": lab.mock("db", stderr="db is up\n"), "modern": lab.mock("modern", "--modern")}
        lab.serve(servers)
        for name in servers:
            lab.expect(name, "ready")
        yield lab, client


def running_binary(lab: MockLab) -> Path:
    return Path(f"/proc/{lab.supervisor.pid}/exe").resolve()


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize("upgrades", [1, 2], ids=["once", "and-again"])
def test_every_state_comes_through_an_upgrade(old_lab: MockLab, name: str, upgrades: int) -> None:
    """The second upgrade shows that this build also hands on whatever it was handed."""
    host = Host(old_lab, HOSTS[name])
    events = old_lab.events()
    host.upgrade(BINARY, old_lab.dir / "handover.json")
    if upgrades == 2:
        old_lab.command("upgrade", "--wait", "1s")
    assert running_binary(old_lab) == BINARY
    host.check()
    assert old_lab.events()[: len(events)] == events


class Traffic:
    """Agents that call without pause, each call with a text of its own."""

    def __init__(self, agents: list[Agent]) -> None:
        self.agents = agents
        self.answered: list[list[str]] = [[] for _ in agents]
        self.stopping = threading.Event()
        self.pool = ThreadPoolExecutor(len(agents))
        self.callers = [self.pool.submit(self.keep_calling, number) for number in range(len(agents))]

    def keep_calling(self, number: int) -> None:
        for turn in itertools.takewhile(lambda _: not self.stopping.is_set(), range(100_000)):
            text = f"{number}-{turn}"
            assert text_in(self.agents[number].call("sleep", ms=turn % 4 * 10, text=text)) == text
            self.answered[number].append(text)

    def await_calls(self, count: int) -> None:
        """Waits until every agent has had this many more answers."""
        goals = [len(texts) + count for texts in self.answered]

        def are_reached() -> bool:
            for caller in self.callers:
                assert not caller.done(), caller.result()
            return all(len(texts) >= goal for texts, goal in zip(self.answered, goals, strict=True))

        eventually("every agent is answered", are_reached)

    def close(self) -> None:
        self.stopping.set()
        self.pool.shutdown()
        for caller in self.callers:
            caller.result()


def test_under_traffic_no_call_is_lost_or_repeated(old_lab: MockLab, released: Path) -> None:
    lab = old_lab
    port = free_port()
    servers = {
        "db": lab.mock("db"),
        "modern": lab.mock("modern", "--modern"),
        "http": lab.remote_mock("http", "/mcp")[0],
        "sse": lab.remote_mock("sse", "/sse")[0],
        "ws": lab.mock("ws", f"--port={port}") | {"url": f"ws://127.0.0.1:{port}/ws"},
    }
    # The released supervisor reads the stderr of the new binary's check, and debug lines must not confuse it.
    lab.env["MCPWARDEN_LOG"] = "debug"
    lab.serve(servers)
    del lab.env["MCPWARDEN_LOG"]
    agents: list[Agent] = [HttpAgent(lab, era, f"/mcp/{name}") for name in servers for era in (LEGACY, MODERN)]
    agents += [ConnectAgent(lab, era, "db", binary=build) for era in (LEGACY, MODERN) for build in (released, BINARY)]

    with closing(Traffic(agents)) as traffic:
        traffic.await_calls(10)
        lab.install(BINARY)
        for client in (released, BINARY):
            lab.command("upgrade", binary=client)
            traffic.await_calls(10)

    answered = Counter(text for texts in traffic.answered for text in texts)
    served = Counter(call["params"]["arguments"]["text"] for name in servers for call in lab.seen(name, "tools/call"))
    assert served == answered
    assert running_binary(lab) == BINARY and lab.status()["generation"] == 3
    assert [len(lab.pids(name)) for name in servers] == [1] * len(servers)
    counts = [agent["calls"] for agent in json.loads(lab.command("agents", "--json"))["agents"]]
    assert sum(counts) == answered.total()


def test_commands_act_on_the_other_build(crossed: tuple[MockLab, Path]) -> None:
    lab, client = crossed
    agent = HttpAgent(lab, MODERN, "/mcp/db?agent=editor")

    def command(line: str) -> str:
        return lab.command(*line.split(), binary=client)

    command("probe db")
    command("trip db --tool echo --reason maintenance --for 1h")
    assert refusal_in(agent.call("echo")) == "held"
    command("reset db --tool echo")
    assert agent.echo("released") == "released"

    agent.begin("tools/call", name="hang")
    (call,) = eventually("the call is in flight", lambda: json.loads(command("calls --json"))["calls"])
    assert "editor" in command("agents")
    command(f"cancel {call['id']}")
    assert refusal_in(agent.finish()) == "cancelled"

    command("restart db --force")
    assert len(lab.pids("db")) == 2
    assert "db is up" in command("logs db")
    command("evict db")
    assert lab.server("db")["state"] == "stopped"
    command("drain modern --reason maintenance")
    assert lab.server("modern")["breaker"]["hold"]["reason"] == "maintenance"

    for line in ("status", "events", "report", "check db"):
        assert "db" in command(line)
    command("reload")
    assert lab.events(kind="reloaded")
    assert lab.run("trip", "absent", binary=client).returncode == lab.run("trip", "absent").returncode != 0
    command("stop")
    assert lab.supervisor.wait(10) == 0


def test_a_client_reads_every_state_of_the_other_build(released: Path) -> None:
    def summary(lab: MockLab, client: Path) -> list[list[object]]:
        rows = json.loads(lab.command("status", "--json", binary=client))["servers"]
        return [[row["name"], row["state"], row["breaker"]["state"], row["last_error"]] for row in rows]

    with lab_of(released) as lab:
        Host(lab, HOSTS["troubles"])
        for supervisor in (released, BINARY):
            assert running_binary(lab) == supervisor
            eventually("both builds see the same", lambda: summary(lab, released) == summary(lab, BINARY))
            for client in (released, BINARY):
                assert "cannot open the index" in lab.command("report", binary=client)
            if supervisor == released:
                lab.install(BINARY)
                lab.command("upgrade", "--wait", "1s")


def test_connect_reaches_the_other_build(crossed: tuple[MockLab, Path]) -> None:
    lab, client = crossed
    for era, server in itertools.product((LEGACY, MODERN), ("db", "modern")):
        assert ConnectAgent(lab, era, server, "--as", "editor", binary=client).echo("hello") == "hello"
    assert text_in(ConnectAgent(lab, LEGACY, binary=client).call("db__echo", text="fleet")) == "fleet"
    assert "editor" in lab.command("agents")
    refused = lab.run("connect", "absent", binary=client)
    assert refused.returncode == 2 and "absent" in refused.stderr


def test_a_console_shows_and_steers_the_other_build(crossed: tuple[MockLab, Path]) -> None:
    lab, client = crossed
    console = Terminal(lab, [client, "attach"])
    console.expect("db", "ready")
    console.confirm("T")
    console.expect("db", "held")
    assert lab.server("db")["breaker"]["state"] == "held"
    console.press("q")
    console.expect("exit=0")


def test_consoles_of_both_builds_follow_an_upgrade(old_lab: MockLab, released: Path) -> None:
    old_lab.serve({"db": old_lab.mock("db")})
    consoles = [Terminal(old_lab, [client, "attach"]) for client in (released, BINARY)]
    for console in consoles:
        console.expect("db", "ready")
    old_lab.install(BINARY)
    old_lab.command("upgrade")
    old_lab.command("trip", "db")
    for console in consoles:
        console.expect("db", "held")
