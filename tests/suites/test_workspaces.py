"""Thirteen busy workspaces of one real server, each a tree of npx, a shell and node, share three slots."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import pytest
from mcp import Client

from agents import bridge, text_of
from lab import NODE_PROJECT, Lab

pytestmark = pytest.mark.anyio

WORKSPACES = 13
CAP = 3
CALLS_EACH = 3


def trees_under(root: Path) -> set[str]:
    """The workspaces that the process table shows a server's process for, whoever its parent is by now."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        # npx rewrites its command line, and so the environment is what marks a tree.
        with suppress(OSError):
            for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                if entry.startswith(b"SUITE_WORKSPACE=" + bytes(root)):
                    found.add((pid, entry.decode()))
    # A scan takes time. Only those that outlive it were all there at one moment.
    return {workspace for pid, workspace in found if still_runs(pid)}


def still_runs(pid: str) -> bool:
    with suppress(OSError):
        return bool(Path(f"/proc/{pid}/environ").read_bytes())
    return False


@contextmanager
def census(root: Path) -> Iterator[list[int]]:
    counts: list[int] = []
    done = threading.Event()

    def count() -> None:
        while not done.wait(0.05):
            counts.append(len(trees_under(root)))

    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield counts
    finally:
        done.set()
        counter.join()


async def work_in(lab: Lab, workspace: Path, over_http: bool) -> None:
    server = f"{lab.url('files')}?workspace={workspace}" if over_http else bridge(lab, "files", workspace)
    async with Client(server, mode="legacy") as client:
        for _ in range(CALLS_EACH):
            result = await client.call_tool("read_text_file", {"path": str(workspace / "owner.txt")})
            assert text_of(result) == workspace.name
            await anyio.sleep(0.1)


async def test_every_call_succeeds_and_there_is_never_a_fourth_tree(lab: Lab) -> None:
    root = lab.dir / "trees"
    workspaces = [root / f"branch-{number}" for number in range(WORKSPACES)]
    for workspace in workspaces:
        (workspace / ".git").mkdir(parents=True)
        (workspace / "owner.txt").write_text(workspace.name)
    files = {
        "command": "npx",
        "args": ["--offline", "@modelcontextprotocol/server-filesystem", "${workspace}"],
        "env": {"SUITE_WORKSPACE": "${workspace}", "npm_config_update_notifier": "false"},
        "cwd": NODE_PROJECT,
        "scope": "workspace",
    }
    fleet = {"max_servers": CAP, "max_memory": "8GiB", "queue_timeout": "5m"}
    lab.serve({"files": files}, gateway={"workspace_roots": [root]}, fleet=fleet)

    with census(root) as counts:
        async with anyio.create_task_group() as agents:
            for number, workspace in enumerate(workspaces):
                agents.start_soon(work_in, lab, workspace, number % 2 == 0)

    assert max(counts) == CAP
    assert len(lab.events(kind="evicted", reason="over_cap")) >= WORKSPACES - CAP
    lab.command("stop")
    assert not trees_under(root)
