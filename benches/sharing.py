#!/usr/bin/env python3
"""Measures the memory of five real servers for ten agents: with private copies, and then shared.

Usage: benches/sharing.py MCPWARDEN FOLDER. The servers are installed into FOLDER, from npm and PyPI.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

AGENTS = 10
NODE_SERVERS = {"filesystem": "2026.8.31", "memory": "2026.8.31", "everything": "2026.8.31"}
PYTHON_SERVERS = {"time": "2026.10.19", "git": "2026.10.19"}
# The supervisor measures every few seconds, and a server grows for a moment after its start.
SETTLING_SECONDS = 20
MIB = 1 << 20


def install(folder: Path) -> dict[str, list[str]]:
    """Returns each server's command. They are run directly, since `npx` or `uvx` would add processes to each copy."""
    node = [f"@modelcontextprotocol/server-{name}@{version}" for name, version in NODE_SERVERS.items()]
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, *node], check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "python"], check=True)
    python = [f"mcp-server-{name}=={version}" for name, version in PYTHON_SERVERS.items()]
    subprocess.run([folder / "python/bin/pip", "install", "--quiet", *python], check=True)
    commands = {name: [f"{folder}/node_modules/.bin/mcp-server-{name}"] for name in NODE_SERVERS}
    commands["filesystem"].append(str(folder))
    return commands | {name: [f"{folder}/python/bin/mcp-server-{name}"] for name in PYTHON_SERVERS}


def config(commands: dict[str, list[str]], scope: str) -> str:
    lines = ["[fleet]", "max_servers = 100", 'max_memory = "100%"', 'server_memory = "64MiB"']
    for name, (command, *args) in commands.items():
        lines += [f"[servers.{name}]", f"command = {json.dumps(command)}", f"args = {json.dumps(args)}"]
        lines.append(f'scope = "{scope}"')
    return "\n".join(lines)


def open_session(connect: subprocess.Popen[str]) -> None:
    assert connect.stdin and connect.stdout
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "agent", "version": "1"}}
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}), file=connect.stdin)
    connect.stdin.flush()
    connect.stdout.readline()
    print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=connect.stdin, flush=True)


def proportional_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))


def measure(binary: str, commands: dict[str, list[str]], scope: str) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        Path(folder, "config.toml").write_text(config(commands, scope))
        warden = [binary, "--config", f"{folder}/config.toml", "--state-dir", f"{folder}/state"]
        subprocess.run([*warden, "serve", "--detach"], check=True, capture_output=True)
        cleanup.callback(subprocess.run, [*warden, "stop"], capture_output=True)
        pids = []
        for name in [*commands] * AGENTS:
            command = [*warden, "connect", name]
            connect = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            open_session(cleanup.enter_context(connect))
            pids.append(connect.pid)
        copies = len(commands) * (AGENTS if scope == "client" else 1)
        for _ in range(300):
            servers = json.loads(subprocess.check_output([*warden, "status", "--json"]))["servers"]
            if sum(server["state"] == "ready" for server in servers) == copies:
                break
            time.sleep(2)
        else:
            sys.exit(f"not all {copies} copies became ready")
        time.sleep(SETTLING_SECONDS)
        status = json.loads(subprocess.check_output([*warden, "status", "--json"]))
        predicted = sum({row["name"]: row["sharing_would_free_bytes"] or 0 for row in status["servers"]}.values())
        ours = sum(map(proportional_bytes, [status["pid"], *pids]))
        print(f"scope = {scope}: {copies} copies use {status['fleet']['memory_bytes'] // MIB} MiB;", end=" ")
        print(f"status says that sharing would free {predicted // MIB} MiB; mcpwarden itself uses {ours // MIB} MiB")


if __name__ == "__main__":
    installed = install(Path(sys.argv[2]).resolve())
    for each_scope in ("client", "shared"):
        measure(sys.argv[1], installed, each_scope)
