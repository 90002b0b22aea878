"""Fifty mock servers on loopback, the supervisor over them, and the means to disturb both."""

import json
import os
import select
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

CALM = [f"calm{number}" for number in range(34)] + ["calm-http", "calm-ws"]
FAULTY = [f"faulty{number}" for number in range(9)] + [f"faulty-ws{number}" for number in range(4)]
HELD = "held"
# These are never evicted for room, so that they are sure to be serving when a reload breaks them.
BREAKABLE = {"calm0": "replace", "calm1": "overlap"}
MAX_SERVERS = 44
IMPATIENT = """call_timeout = "1s"
start_timeout = "3s"
stop_grace = "200ms"
breaker = { cooldown = "2s" }
keepalive = { interval = "1s", timeout = "500ms", misses = 2 }
restart = { backoff = "100ms", max_backoff = "1s", stable_after = "2s" }
"""


def free_port(taken: set[int]) -> int:
    """From below the range that the kernel hands out, so that it stays free while its server restarts."""
    for port in range(31000, 32000):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            if port not in taken:
                taken.add(port)
                return port
    raise OSError("no free port")


def await_listener(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + 60
    while True:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        assert server.poll() is None and time.monotonic() < deadline, f"nothing listens on {port}"
        time.sleep(0.05)


class Wiretap:
    """Carries TCP to a port, and can cut what it carries."""

    def __init__(self, target: int) -> None:
        self.target, self.flows = target, set[socket.socket]()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        while True:
            threading.Thread(target=self.carry, args=[self.listener.accept()[0]], daemon=True).start()

    def carry(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            self.flows.add(near)
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                (far if source is near else near).sendall(data)
        self.flows.discard(near)

    def cut(self) -> None:
        for flow in list(self.flows):
            with suppress(OSError):
                flow.shutdown(socket.SHUT_RDWR)


class Fleet:
    def __init__(self, binary: Path, mock: Path, folder: Path) -> None:
        self.binary, self.mock, self.folder = str(binary), str(mock), folder
        self.env = {"HOME": str(folder), "MCPWARDEN_CONFIG": str(folder / "config.toml"), "PATH": "/usr/bin:/bin"}
        taken = set[int]()
        self.port = free_port(taken)
        self.ports = {name: free_port(taken) for name in CALM + FAULTY if "-" in name}
        self.taps = {name: Wiretap(port) for name, port in self.ports.items() if name in FAULTY}
        self.remote = subprocess.Popen(self.argv("calm-http"), stdin=subprocess.DEVNULL)
        # A call that found it absent would fail with no fault to explain it.
        await_listener(self.remote, self.ports["calm-http"])
        self.revisions = Counter[str]()
        self.broken: str | None = None
        self.replace("broken.faults", json.dumps({"exit_at_start": 1}))
        self.write_config()
        self.start()

    def argv(self, name: str) -> list[str]:
        era = ["--modern"] if name[-1] in "13579" and name not in self.ports else []
        port = [f"--port={self.ports[name]}"] if name in self.ports else []
        return [self.mock, f"--dir={self.folder}", f"--name={name}", *era, *port]

    def entry(self, name: str) -> str:
        program, *arguments = self.argv("broken" if name == self.broken else name)
        text = f"[servers.{name}]\n" + (IMPATIENT if name in FAULTY else "")
        if name in BREAKABLE:
            text += f'pinned = true\nrollout = "{BREAKABLE[name]}"\n'
        if name == "calm-http":
            return f'{text}url = "http://127.0.0.1:{self.ports[name]}/mcp"\n'
        if name in self.ports:
            text += f'url = "ws://127.0.0.1:{self.taps[name].port if name in self.taps else self.ports[name]}/ws"\n'
        text += f"command = {json.dumps(program)}\nargs = {json.dumps(arguments)}\n"
        return f'{text}env = {{ REVISION = "{self.revisions[name]}" }}\n'

    def write_config(self) -> None:
        head = f'[gateway]\nlisten = "127.0.0.1:{self.port}"\nautostart = false\n'
        head += f'[fleet]\nmax_servers = {MAX_SERVERS}\nmax_memory = "64GiB"\n'
        self.replace("config.toml", head + "".join(map(self.entry, [*CALM, *FAULTY, HELD])))

    def replace(self, name: str, text: str) -> None:
        draft = self.folder / "draft"
        draft.write_text(text)
        draft.chmod(0o600)
        draft.rename(self.folder / name)

    def start(self) -> None:
        with open(self.folder / "serve.log", "ab") as log:
            self.supervisor = subprocess.Popen([self.binary, "serve"], env=self.env, stderr=log)
        deadline = time.monotonic() + 60
        while self.run("status").returncode != 0:
            assert self.supervisor.poll() is None and time.monotonic() < deadline, "the supervisor does not serve"
            time.sleep(0.05)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self.binary, *arguments], env=self.env, capture_output=True, text=True, timeout=90)

    def command(self, *arguments: str) -> str:
        done = self.run(*arguments)
        assert done.returncode == 0, f"{arguments}: {done.stderr}"
        return done.stdout

    def status(self, *names: str) -> dict[str, Any]:
        return dict(json.loads(self.command("status", *names, "--json")))

    def footprint(self) -> dict[str, int]:
        """What the supervisor holds."""
        process = Path(f"/proc/{self.supervisor.pid}")
        memory = next(line for line in (process / "status").read_text().splitlines() if line.startswith("RssAnon"))
        parents = [stat.rpartition(") ")[2].split()[1] for stat in read_all("stat")]
        # The small files of the state folder are kept open from their first write, which may come after minutes.
        descriptors = [link for link in (process / "fd").iterdir() if not os.path.realpath(link).endswith(".json")]
        return {
            "children": parents.count(str(self.supervisor.pid)),
            "descriptors": len(descriptors),
            "heap KiB": int(memory.split()[1]),
        }

    def survivors(self) -> int:
        return sum(f"--dir={self.folder}" in line for line in read_all("cmdline"))

    def deliveries(self) -> Counter[int]:
        """How often servers saw each numbered call."""
        seen = Counter[int]()
        for journal in self.folder.glob("*.journal"):
            for line in journal.read_text().splitlines():
                if (message := json.loads(line).get("message") or {}).get("method") == "tools/call":
                    seen[int(message["params"]["arguments"]["text"])] += 1
        return seen

    def close(self) -> None:
        for process in [self.supervisor, self.remote]:
            process.terminate()
            process.wait(60)


def read_all(name: str) -> list[str]:
    texts = []
    for path in Path("/proc").glob(f"[0-9]*/{name}"):
        with suppress(OSError):
            texts.append(path.read_text(errors="replace"))
    return texts
