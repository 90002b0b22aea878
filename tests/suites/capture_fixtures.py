"""Captures what a released binary stores and exchanges. See tests/fixtures/README.md.

Usage: python3 -B tests/suites/capture_fixtures.py BINARY FOLDER
"""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from busy_host import HOSTS, SECRET, Host
from lab import TIMEOUT, Json, eventually
from mock_lab import MockLab
from raw_agents import LEGACY, MODERN, ConnectAgent, HttpAgent

# The tests replace this path with their own folder's.
HOME = Path("/tmp/mcpwarden-fixture")
# A catalog's digest covers the config's folder. By this path, that is the same wherever a test runs.
PORTABLE_CONFIG = "/proc/self/cwd/config.toml"
CLIENT_FILES = {
    ".cursor/mcp.json": """{
  // This comment comes back with an undo.
  "mcpServers": {
    "my notes": {"command": "mock-server", "args": ["--dir=.", "--name=notes"], "env": {"KEY": "${env:DB_KEY}"}}
  }
}
""",
    ".codex/config.toml": """[mcp_servers.search]
command = "mock-server"
args = ["--dir=.", "--name=search"]
tool_timeout_sec = 90
disabled_tools = ["crash"]
""",
    ".hermes/config.yaml": """mcp_servers:
  wiki:
    command: mock-server
    args: ["--dir=.", "--name=wiki"]
""",
}
# A transcript's name, and the command that makes it. They run in this order, on one supervisor.
COMMANDS = {
    "status": "status --json",
    "probe": "probe db",
    "trip": "trip db --tool crash --reason maintenance --for 1h",
    "reset": "reset db --tool crash",
    "calls": "calls --json",
    "agents": "agents --json",
    "cancel": "cancel {call}",
    "restart": "restart db --force",
    "logs": "logs db --json",
    "evict": "evict db",
    "drain": "drain db --reason maintenance --for 1h",
    "events": "events --json --server db --since 1h -n 5",
    "report": "report --json",
    "check": "check db",
    "reload": "reload",
    "refused": "cancel 999999",
    "upgrade": "upgrade",
    "stop": "stop",
}


@contextmanager
def fresh_lab(binary: Path) -> Iterator[MockLab]:
    HOME.mkdir(0o700)
    try:
        with closing(MockLab(HOME, binary)) as lab:
            yield lab
    finally:
        shutil.rmtree(HOME)


def save(path: Path, text: str) -> None:
    """Writes a fixture. The host's name is all that is changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for gap in ("", " "):
        text = text.replace(f'"host":{gap}{json.dumps(socket.gethostname())}', f'"host":{gap}"prod-1"')
    path.write_text(text)


def pass_lines(source: socket.socket, sink: socket.socket, mark: str, lines: list[str]) -> None:
    with suppress(OSError), source.makefile("rb") as reader:
        for line in reader:
            lines.append(f"{mark} {line.decode()}")
            sink.sendall(line)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def recording(target: Path) -> Iterator[list[str]]:
    """Records the lines of each connection that goes to the target by way of HOME/recorder."""
    lines: list[str] = []

    def accept(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                supervisor = socket.socket(socket.AF_UNIX)
                supervisor.connect(str(target))
                lines.append("* connection\n")
                for way in [(client, supervisor, ">", lines), (supervisor, client, "<", lines)]:
                    threading.Thread(target=pass_lines, args=way, daemon=True).start()

    with socket.create_server(str(HOME / "recorder"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield lines
        listener.shutdown(socket.SHUT_RDWR)
    (HOME / "recorder").unlink()


def transcribe(lab: MockLab, command: str) -> str:
    with recording(lab.state / "control") as lines:
        done = lab.run("--socket", "recorder", *command.split())
    printed = [f"= {line}\n" for line in done.stdout.splitlines()]
    return "".join([f"$ {command}\n", *lines, *printed, f"? {done.returncode}\n"])


def capture_handovers(binary: Path, out: Path) -> None:
    for name, scenes in HOSTS.items():
        with fresh_lab(binary) as lab:
            host = Host(lab, scenes)
            if name == "troubles":
                save(out / "control/00-status-of-troubles.txt", transcribe(lab, "status --json"))
            host.upgrade(binary, HOME / "handover.json")
            save(out / f"handovers/{name}.json", (HOME / "handover.json").read_text())


def capture_transcripts(binary: Path, out: Path) -> None:
    with fresh_lab(binary) as lab:
        lab.serve({"db": lab.mock("db", stderr="db is up\n")})
        for name, server in [("accepted", "db"), ("refused", "absent")]:
            with recording(lab.state / "agents") as lines:
                lab.run("--socket", "recorder", "connect", server, "--as", "editor")
            save(out / f"connect/{name}.txt", "".join([f"$ connect {server} --as editor\n", *lines]))
        agent = ConnectAgent(lab, LEGACY, "db", "--as", "editor")
        agent.echo("hello")
        agent.call("fail")
        agent.begin("tools/call", name="hang")
        (call,) = eventually("the call is in flight", lambda: json.loads(lab.command("calls", "--json"))["calls"])
        for number, (name, command) in enumerate(COMMANDS.items(), 1):
            save(out / f"control/{number:02}-{name}.txt", transcribe(lab, command.format(call=call["id"])))


class Issuer(BaseHTTPRequestHandler):
    """An OAuth issuer that approves every login."""

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        base = f"http://{self.headers['Host']}"
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        endpoints = {f"{name}_endpoint": f"{base}/{name}" for name in ("authorization", "token", "registration")}
        tokens = {"access_token": "made-up-access-token", "refresh_token": "made-up-refresh-token"}
        documents: dict[str, Json] = {
            "/resource": {"resource": base, "authorization_servers": [base]},
            "/.well-known/oauth-authorization-server": {
                "issuer": base,
                "code_challenge_methods_supported": ["S256"],
                **endpoints,
            },
            "/registration": {"client_id": "made-up", "client_secret": "made-up-client-secret", "redirect_uris": []},
            "/token": {"token_type": "Bearer", "scope": "read", "expires_in": 100 * 365 * 86400, **tokens},
        }
        if url.path == "/authorization":
            self.send_response(302)
            answer = urlencode({"code": "made-up", "state": query["state"], "iss": base})
            self.send_header("Location", f"{query['redirect_uri']}?{answer}")
        elif url.path in documents:
            self.send_response(200)
        else:
            self.send_response(401)
            self.send_header("WWW-Authenticate", f'Bearer resource_metadata="{base}/resource", scope="read"')
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(documents.get(url.path, {})).encode())

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


def capture_login(binary: Path, out: Path) -> None:
    with fresh_lab(binary) as lab, ThreadingHTTPServer(("127.0.0.1", 0), Issuer) as issuer:
        threading.Thread(target=issuer.serve_forever, daemon=True).start()
        lab.configure({"api": {"url": f"http://127.0.0.1:{issuer.server_port}/mcp"}})
        argv = [str(binary), "login", "api"]
        with subprocess.Popen(argv, env=lab.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as login:
            assert login.stdout
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            browser.open(login.stdout.readline().strip()).close()
            assert login.wait(TIMEOUT) == 0
        issuer.shutdown()
        save(out / "login/api.json", (lab.state / "credentials/api.json").read_text())


def capture_import(binary: Path, out: Path) -> None:
    with fresh_lab(binary) as lab:
        for name, text in CLIENT_FILES.items():
            save(HOME / name, text)
            save(out / "import/before" / name, text)
        lab.env["DB_KEY"] = SECRET
        lab.command("import", "--apply", "--save-env")
        for path in [lab.config, *HOME.glob("env/*"), *lab.state.glob("imports/*"), *map(HOME.joinpath, CLIENT_FILES)]:
            save(out / "import/after" / path.relative_to(HOME), path.read_text())


def capture_database(binary: Path, out: Path) -> None:
    with fresh_lab(binary) as lab:
        lab.env["DB_KEY"] = SECRET
        (HOME / "db.env").write_text("REGION=north\n")
        launch = {"env": {"KEY": "${DB_KEY}", "MOTTO": 'say "héllo"\t\\'}, "env_file": "db.env", "cwd": "."}
        servers = {
            "db": lab.mock("db") | launch | {"inherit_env": True, "protocol": "legacy"},
            "modern": lab.mock("modern", "--modern"),
            "broken": lab.mock("broken", exit_at_start=2, stderr=f"cannot open the index with {SECRET}\n"),
            "private": lab.mock("private") | {"scope": "client"},
            "remote": lab.remote_mock("remote", "/sse")[0] | {"transport": "sse", "headers": {"X-Team": "${DB_KEY}"}},
        }
        lab.configure(servers, defaults={"start": "lazy", "restart": {"attempts": 1}})
        lab.start("--config", PORTABLE_CONFIG)
        for name in servers:
            agent = HttpAgent(lab, MODERN, f"/mcp/{name}?agent=editor")
            agent.call("echo")
            agent.request("tools/list")
        HttpAgent(lab, MODERN, "/mcp/db").call("crash")
        lab.expect("db", "failed")
        lab.command("trip", "db", "--tool", "crash", "--reason", "it crashes")
        lab.command("trip", "broken", "--reason", "a migration", "--for", "87000h")
        lab.command("drain", "modern")
        lab.command("reload")
        save(out / "database/events.jsonl", lab.command("events", "--json"))
        lab.command("stop")
        save(out / "database/config.toml", lab.config.read_text())
        save(out / "database/db.env", (HOME / "db.env").read_text())
        # This folds the write-ahead log into the file, if one was left.
        with closing(sqlite3.connect(lab.state / "history.db")) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copy(lab.state / "history.db", out / "database/history.db")


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    binary, out = (Path(argument).resolve() for argument in sys.argv[1:])
    for capture in (capture_database, capture_login, capture_import, capture_transcripts, capture_handovers):
        print(capture.__name__, flush=True)
        capture(binary, out)


if __name__ == "__main__":
    main()
