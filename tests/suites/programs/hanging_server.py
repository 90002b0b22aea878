"""A stdio MCP server with a tool for each way to hang. It needs only the standard library, so that uvx can run it.

Each tool takes `port` and `path`, for a backend and a file. A cancellation kills the server's children, as the SDKs
do, so a diagnosis that came after it would find nothing.
"""

import asyncio
import contextlib
import fcntl
import itertools
import json
import os
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

Tool = Callable[[int, str], object]
TOOLS: dict[str, Tool] = {}
children: list[subprocess.Popen[bytes]] = []
pool: list[socket.socket] = []
writing = threading.Lock()


def tool(function: Tool) -> Tool:
    TOOLS[function.__name__] = function
    return function


def start(*command: str) -> subprocess.Popen[bytes]:
    children.append(child := subprocess.Popen(command))
    return child


def connect(port: int) -> socket.socket:
    pool.append(connection := socket.create_connection(("127.0.0.1", port)))
    return connection


@tool
def nothing(port: int, path: str) -> None:
    pass


@tool
def leave_decoys(port: int, path: str) -> None:
    """Leaves an old child, a connection with an old request that was never answered, and a lock of its own."""
    start("sleep", "600")
    connect(port).sendall(b"hello")
    fcntl.flock(os.open(f"{path}.own", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)


@tool
def spin(port: int, path: str) -> None:
    while True:
        pass


@tool
def spin_in_two_threads(port: int, path: str) -> None:
    threading.Thread(target=spin, args=(port, path), daemon=True).start()
    spin(port, path)


@tool
def spin_holding_the_gil(port: int, path: str) -> None:
    sum(itertools.repeat(0))


@tool
def stop(port: int, path: str) -> None:
    os.kill(os.getpid(), signal.SIGSTOP)
    # Another thread may take the signal, and this one could reply before it is stopped too.
    deadlock(port, path)


@tool
def child(port: int, path: str) -> None:
    start("tail", "-f", "/dev/null").wait()


@tool
def child_behind_a_shell(port: int, path: str) -> None:
    start("sh", "-c", "sleep 600; true").wait()


@tool
def flock(port: int, path: str) -> None:
    fcntl.flock(os.open(path, os.O_RDWR), fcntl.LOCK_EX)


@tool
def lockf(port: int, path: str) -> None:
    fcntl.lockf(os.open(path, os.O_RDWR), fcntl.LOCK_EX)


@tool
def open_file_lock(port: int, path: str) -> None:
    fcntl.fcntl(os.open(path, os.O_RDWR), fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))


@tool
def sqlite(port: int, path: str) -> None:
    sqlite3.connect(path, timeout=600).execute("BEGIN EXCLUSIVE")


@tool
def http(port: int, path: str) -> None:
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/")


@tool
def query_after_a_greeting(port: int, path: str) -> None:
    async def query() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        await reader.readline()
        await asyncio.sleep(0.05)
        writer.write(b"SELECT 1\n")
        await reader.readline()

    asyncio.run(query())


@tool
def connecting(port: int, path: str) -> None:
    connect(port)


@tool
def uninterruptible(port: int, path: str) -> None:
    """A parent sleeps uninterruptibly until its vforked child calls exec, and this child first opens a silent pipe."""
    os.mkfifo(pipe := f"{path}.pipe")
    spawn = (
        f"import os; os.posix_spawnp('true', ['true'], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, {pipe!r}, 0, 0)])"
    )
    start(sys.executable, "-c", spawn)


@tool
def deadlock(port: int, path: str) -> None:
    threading.Event().wait()


@tool
def deadlock_after_a_reply(port: int, path: str) -> None:
    connection = connect(port)
    connection.sendall(b"SELECT 1\n")
    connection.recv(100)
    start("true").wait()
    deadlock(port, path)


@tool
def poll_forever(port: int, path: str) -> None:
    while True:
        time.sleep(0.05)


def respond(method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        identity = {"name": "hanging", "version": "1"}
        return {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}}
    if method == "tools/call":
        TOOLS[params["name"]](params["arguments"]["port"], params["arguments"]["path"])
        return {"result": {"content": []}}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "no such method"}}


def handle(message: dict[str, Any]) -> None:
    if message.get("method") == "notifications/cancelled":
        for process in children:
            process.kill()
        Path("cancelled").touch()
    elif "method" in message and "id" in message:
        reply = {"jsonrpc": "2.0", "id": message["id"], **respond(message["method"], message.get("params", {}))}
        with writing, contextlib.suppress(BrokenPipeError):
            print(json.dumps(reply), flush=True)


def main() -> None:
    for line in sys.stdin:
        threading.Thread(target=handle, args=(json.loads(line),), daemon=True).start()


if __name__ == "__main__":
    main()
