"""Planted hangs, in Python and Node and behind the real npx and uvx, are named rightly or not at all."""

import fcntl
import json
import os
import shutil
import socket
import sqlite3
import sys
import threading
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import anyio
import pytest
from mcp import Client

from lab import PROGRAMS, PYTHON_BIN, Json, Lab, descendants, eventually

pytestmark = pytest.mark.anyio

BRISK = {"call_timeout": "2s", "stop_grace": "200ms", "breaker": {"failures": 1, "cooldown": "1s"}}


def python(folder: Path) -> Json:
    return {"command": sys.executable, "args": [PROGRAMS / "hanging_server.py"]}


def node(folder: Path) -> Json:
    return {"command": "node", "args": [PROGRAMS / "hanging_server.cjs"]}


def uvx(folder: Path) -> Json:
    wheel = folder / "hanging_server-1-py3-none-any.whl"
    metadata = {
        "METADATA": "Metadata-Version: 2.1\nName: hanging-server\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nhanging-server = hanging_server:main\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(PROGRAMS / "hanging_server.py", "hanging_server.py")
        for name, text in metadata.items():
            archive.writestr(f"hanging_server-1.dist-info/{name}", text)
    arguments = ["--offline", "--python", sys.executable, "--from", wheel, "hanging-server"]
    return {"command": PYTHON_BIN / "uvx", "args": arguments}


def npx(folder: Path) -> Json:
    (package := folder / "package").mkdir()
    shutil.copy(PROGRAMS / "hanging_server.cjs", package)
    manifest = {"name": "hanging-server", "version": "1.0.0", "bin": "hanging_server.cjs"}
    (package / "package.json").write_text(json.dumps(manifest))
    arguments = ["--offline", "--yes", f"--package={package}", "hanging-server"]
    return {"command": "npx", "args": arguments, "env": {"npm_config_update_notifier": "false"}}


def silent_backend(lab: Lab) -> int:
    """The kernel accepts connections and data for it, and nothing ever reads them."""
    return int(lab.cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1])


def full_backend(lab: Lab) -> int:
    """Its queue of connections is full, so the kernel drops each further attempt."""
    address = lab.cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0)).getsockname()
    lab.cleanup.enter_context(socket.create_connection(address))
    return int(address[1])


def backend_that_says_one_line(lab: Lab, reads_first: bool) -> int:
    listener = lab.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def serve() -> None:
        with suppress(OSError), listener.accept()[0] as connection:
            if reads_first:
                connection.recv(100)
            connection.sendall(b"ready\n")
            while connection.recv(100):
                pass

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def hold_locks(lab: Lab, path: Path, tool: str) -> None:
    if tool == "sqlite":
        lab.cleanup.enter_context(closing(sqlite3.connect(path))).execute("BEGIN EXCLUSIVE")
    else:
        file = lab.cleanup.enter_context(path.open("w"))
        fcntl.flock(file, fcntl.LOCK_EX)
        fcntl.lockf(file, fcntl.LOCK_EX)


BACKENDS: dict[str, Callable[[Lab], int]] = {
    "connecting": full_backend,
    "query_after_a_greeting": lambda lab: backend_that_says_one_line(lab, reads_first=False),
    "deadlock_after_a_reply": lambda lab: backend_that_says_one_line(lab, reads_first=True),
}
LOCK = "{path}, which {us} holds"
BACKEND = "127.0.0.1:{port}"
# A way to launch the server, the tool that hangs, the kind of its diagnosis, and a part of the message.
HANGS = [
    (python, "spin", "spinning", "python"),
    (python, "spin_in_two_threads", "spinning", "python"),
    (python, "stop", "stopped", "python"),
    (python, "child_behind_a_shell", "waiting_for_child", "sleep (pid"),
    (python, "lockf", "waiting_for_lock", LOCK),
    (python, "open_file_lock", "waiting_for_lock", LOCK),
    (python, "sqlite", "waiting_for_lock", LOCK),
    (python, "query_after_a_greeting", "waiting_for_network", BACKEND),
    (python, "connecting", "waiting_for_network", f"connecting to {BACKEND}"),
    (python, "deadlock_after_a_reply", "unknown", "Ruled out"),
    (python, "poll_forever", "unknown", "Ruled out"),
    (uvx, "spin_holding_the_gil", "spinning", "of a core"),
    (uvx, "child", "waiting_for_child", "tail (pid"),
    (uvx, "flock", "waiting_for_lock", LOCK),
    (uvx, "http", "waiting_for_network", BACKEND),
    (uvx, "deadlock", "unknown", "Ruled out"),
    (node, "spin_making_garbage", "spinning", "node"),
    (node, "child_blocking_the_loop", "waiting_for_child", "sleep (pid"),
    (node, "connecting", "waiting_for_network", f"connecting to {BACKEND}"),
    (node, "poll_forever", "unknown", "Ruled out"),
    (npx, "spin", "spinning", "node"),
    (npx, "stop", "stopped", "node"),
    (npx, "child", "waiting_for_child", "tail (pid"),
    (npx, "http", "waiting_for_network", BACKEND),
    (npx, "deadlock", "unknown", "Ruled out"),
]


def agent(lab: Lab) -> Client:
    return Client(lab.url("orders"), mode="legacy")


async def call(client: Client, tool: str, port: int = 0, path: Path | str = "") -> str:
    """Returns "ok", or the reason for which the supervisor ended the call."""
    result = await client.call_tool(tool, {"port": port, "path": str(path)})
    return str((result.meta or {})["mcpwarden/error"]["reason"]) if result.is_error else "ok"


def diagnosis_of(lab: Lab, kind: str) -> Json:
    return dict(eventually(f"there is a {kind} event", lambda: lab.events(kind=kind))[0]["diagnosis"])


@pytest.mark.parametrize(("launch", "tool", "kind", "words"), HANGS)
async def test_a_hang_is_named(lab: Lab, launch: Callable[[Path], Json], tool: str, kind: str, words: str) -> None:
    port, path = BACKENDS.get(tool, silent_backend)(lab), lab.dir / "orders.db"
    hold_locks(lab, path, tool)
    lab.serve({"orders": {**launch(lab.dir), **BRISK, "tools": {tool: {"call_timeout": "1s"}}, "cwd": lab.dir}})
    async with agent(lab) as client:
        assert await call(client, "leave_decoys", silent_backend(lab), path) == "ok"
        await anyio.sleep(0.1)
        assert await call(client, tool, port, path) == "timeout"

    diagnosis = diagnosis_of(lab, "breaker_opened")
    us = f"{Path('/proc/self/comm').read_text().strip()} (pid {os.getpid()})"
    assert diagnosis["kind"] == kind and words.format(port=port, path=path, us=us) in diagnosis["message"], diagnosis
    server = lab.server("orders")
    assert server["diagnosis"] == diagnosis and diagnosis["message"] in server["why"]


async def test_uninterruptible_sleep_is_named(lab: Lab) -> None:
    lab.serve({"orders": {**python(lab.dir), **BRISK, "cwd": lab.dir}})
    async with agent(lab) as client:
        assert await call(client, "uninterruptible", path=lab.dir / "orders") == "ok"
        eventually("a process sleeps uninterruptibly", lambda: has_uninterruptible_process(lab))
        await anyio.sleep(0.1)
        assert await call(client, "deadlock") == "timeout"
    assert diagnosis_of(lab, "breaker_opened")["kind"] == "waiting_for_disk"


def has_uninterruptible_process(lab: Lab) -> bool:
    # The supervisor's descendants are the watchdog, the server, its child, and that child's vforked copy.
    return len(descendants(lab.supervisor.pid)) == 4


async def test_a_missed_probe_is_diagnosed_before_the_restart(lab: Lab) -> None:
    keepalive = {"interval": "300ms", "timeout": "2s", "misses": 1}
    lab.serve({"orders": {**npx(lab.dir), "keepalive": keepalive, "stop_grace": "200ms", "cwd": lab.dir}})
    async with agent(lab) as client:
        assert await call(client, "nothing") == "ok"
        with anyio.move_on_after(0.5):
            await call(client, "child_blocking_the_loop")
    diagnosis = diagnosis_of(lab, "restarting")
    assert diagnosis["kind"] == "waiting_for_child" and "sleep (pid" in diagnosis["message"], diagnosis
    eventually("it is ready again", lambda: lab.events(kind="ready")[1:])
    assert lab.server("orders")["diagnosis"] == diagnosis


async def test_the_cancellation_follows_the_look_and_a_success_clears_the_diagnosis(lab: Lab) -> None:
    lab.serve({"orders": {**python(lab.dir), **BRISK, "cwd": lab.dir}})
    async with agent(lab) as client:
        assert await call(client, "child") == "timeout"
        assert diagnosis_of(lab, "breaker_opened")["kind"] == "waiting_for_child"
        eventually("the server hears of the cancellation", (lab.dir / "cancelled").exists)
        eventually("the breaker is half-open", lambda: lab.events(kind="breaker_half_open"))
        assert await call(client, "nothing") == "ok"
    server = lab.server("orders")
    assert server["diagnosis"] is None and "tail" not in server["why"]
