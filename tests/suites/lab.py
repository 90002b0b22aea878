"""What a suite works with: a scratch folder, a supervisor in it, and the processes that a test starts."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

SUITES = Path(__file__).resolve().parent
PROGRAMS = SUITES / "programs"
CACHE = SUITES / ".cache"
PYTHON_BIN = Path(sys.executable).parent
NODE_PROJECT = CACHE / "node"
NODE_BIN = NODE_PROJECT / "node_modules/.bin"
BINARY = Path(os.environ.get("MCPWARDEN_BINARY", SUITES / "../../target/debug/mcpwarden")).resolve()
MOCK_SERVER = Path(os.environ.get("MCPWARDEN_MOCK_SERVER", BINARY.parent / "examples/mock-server")).resolve()
# How long anything may take. Only a failing test waits for all of it.
TIMEOUT = 90.0
PORT_TURNS = itertools.count(os.getpid() * 613)

T = TypeVar("T")
Json = dict[str, Any]
Table = Mapping[str, object]


def eventually(what: str, find: Callable[[], T | None], within: float = TIMEOUT) -> T:
    """Waits until `find` returns something true, and returns that."""
    deadline = time.monotonic() + within
    while not (found := find()):
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.1)
    return found


def free_port() -> int:
    """From below the range that the kernel hands out, so that nothing takes it before its server has started."""
    for turn in itertools.islice(PORT_TURNS, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 20_000 + turn % 10_000)):
            return port
    raise OSError("no free port")


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def parent_of(pid: int) -> int | None:
    """None if the process is gone, or a zombie."""
    with suppress(OSError, ValueError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[:2]
        return None if state == "Z" else int(parent)
    return None


def alive(pid: int) -> bool:
    return parent_of(pid) is not None


def descendants(root: int) -> list[int]:
    parents = {int(name): parent_of(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    found = [root]
    for ancestor in found:
        found += [pid for pid, parent in parents.items() if parent == ancestor]
    return found[1:]


def signal_descendant(root: int, pid: int, number: signal.Signals) -> None:
    """Signals a process only if it stems from one that we started."""
    handle = os.pidfd_open(pid)
    try:
        assert pid in descendants(root), f"{pid} does not stem from {root}"
        signal.pidfd_send_signal(handle, number)
    finally:
        os.close(handle)


def toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, default=str)


class Lab:
    """One supervisor's config, state and port. All that it starts is ended by `close`."""

    supervisor: subprocess.Popen[bytes]

    def __init__(self, folder: Path, binary: Path = BINARY) -> None:
        self.dir = folder
        self.binary = binary
        self.port = free_port()
        self.cleanup = ExitStack()
        self.config = folder / "config.toml"
        self.state = folder / "state"
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "MCPWARDEN_CONFIG": str(self.config),
            "MCPWARDEN_STATE_DIR": str(self.state),
        }

    def configure(self, servers: Mapping[str, Table], **tables: Table) -> None:
        tables["gateway"] = {"listen": f"127.0.0.1:{self.port}", **tables.get("gateway", {})}
        self.config.touch(0o600)
        everything = {**tables, "servers": servers}
        self.config.write_text("".join(f"{name} = {toml(table)}\n" for name, table in everything.items()))

    def serve(self, servers: Mapping[str, Table], **tables: Table) -> None:
        """Configures and starts the supervisor, and waits until it answers."""
        self.configure(servers, **tables)
        self.start()

    def start(self, *arguments: str) -> None:
        """Starts the supervisor on the config that is there, and waits until it answers."""
        self.supervisor = self.spawn("serve", [self.binary, *arguments, "serve"])

        def answers() -> bool:
            assert self.supervisor.poll() is None, f"serve ended: {self.log('serve')}"
            return self.run("status").returncode == 0

        eventually("the supervisor answers", answers)

    def spawn(self, name: str, argv: Sequence[str | Path], **env: str) -> subprocess.Popen[bytes]:
        """Starts a program in the background, with its output in NAME.log."""
        with open(self.dir / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                argv, env=self.env | env, cwd=self.dir, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.cleanup.callback(end, process)
        return process

    def log(self, name: str) -> str:
        return (self.dir / f"{name}.log").read_text(errors="replace")

    def run(self, *arguments: str, binary: Path | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [binary or self.binary, *arguments],
            env=self.env,
            cwd=self.dir,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )

    def command(self, *arguments: str, binary: Path | None = None) -> str:
        """The output of a command that must succeed."""
        done = self.run(*arguments, binary=binary)
        assert done.returncode == 0, done
        return done.stdout

    def url(self, server: str = "") -> str:
        return f"http://127.0.0.1:{self.port}/mcp/{server}".rstrip("/")

    def status(self) -> Json:
        return dict(json.loads(self.command("status", "--json")))

    def server(self, name: str) -> Json:
        return dict(next(row for row in self.status()["servers"] if row["name"] == name))

    def events(self, **fields: object) -> list[Json]:
        events = [json.loads(line) for line in self.command("events", "--json").splitlines()]
        return [event for event in events if all(event.get(key) == value for key, value in fields.items())]

    def close(self) -> None:
        self.cleanup.close()


def end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
