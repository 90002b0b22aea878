"""A FastMCP server in front of a TCP backend. It has a fault for as long as the file NAME.fault names it.

backend_server.py NAME PORT
"""

import mmap
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import anyio
from mcp.server.fastmcp import FastMCP

NAME, PORT = sys.argv[1], int(sys.argv[2])
SECONDS_FOR_A_CALL = {"slow": 8.0, "stuck": 31.0}
LEAK_STEP = 2 << 20
MAX_LEAK_STEPS = 175

tools = FastMCP(NAME, log_level="CRITICAL")


def fault() -> str:
    with suppress(FileNotFoundError):
        return Path.home().joinpath(f"{NAME}.fault").read_text()
    return ""


@tools.tool()
async def lookup(order: int) -> str:
    socket.create_connection(("127.0.0.1", PORT), timeout=5).close()
    await anyio.sleep(SECONDS_FOR_A_CALL.get(fault(), 0.03))
    return f"order {order}"


def misbehave() -> None:
    # On Linux this lowers only this thread's priority, so that its spinning starves no other test.
    os.nice(19)
    leaked: list[mmap.mmap] = []
    while True:
        if fault() != "leak":
            leaked.clear()
        elif len(leaked) < MAX_LEAK_STEPS:
            leaked.append(mmap.mmap(-1, LEAK_STEP, flags=mmap.MAP_PRIVATE))
            leaked[-1].write(b"x" * LEAK_STEP)
        while fault() == "spin":
            os.urandom(1 << 20)
        time.sleep(0.5)


threading.Thread(target=misbehave, daemon=True).start()
tools.run()
