"""Trees in real cgroups, which each test makes beneath its own. A test is skipped where it may not make one."""

import os
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp import Client

from lab import MOCK_SERVER, Json, Lab, alive, descendants, eventually, signal_descendant

pytestmark = pytest.mark.anyio

# It leaves its session, its environment and its parent at once, so only a cgroup can hold it.
ESCAPE = """(setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >escaped; exec sleep 120' &); exec "$@" """


def mock(script: str = '"$@"; exit') -> Json:
    return {"command": "sh", "args": ["-c", script, "sh", MOCK_SERVER, "--dir=.", "--name=mock"], "stop_grace": "100ms"}


@contextmanager
def new_cgroup(controller: str) -> Iterator[Path]:
    """Makes one in the hierarchy of a version 1 controller, or in that of version 2 for an empty name."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    tops = [top for _, top, kind, options, *_ in mounts if kind == "cgroup" and controller in options.split(",")]
    if not controller:
        tops = [top for _, top, kind, *_ in mounts if kind == "cgroup2"]
    try:
        (folder := Path(tops[0] + groups[controller]) / f"mcpwarden-test-{uuid.uuid4().hex}").mkdir()
    except (LookupError, OSError) as error:
        pytest.skip(f"cannot make a cgroup: {error!r}")
    try:
        yield folder
    finally:
        eventually("the cgroup is empty", lambda: not any(map(Path.read_text, folder.rglob("cgroup.procs"))))
        for path, _, _ in os.walk(folder, topdown=False):
            os.rmdir(path)


def delegated_cgroup(lab: Lab) -> Path:
    folder = lab.cleanup.enter_context(new_cgroup(""))
    os.setxattr(folder, "user.delegate", b"1")
    return folder


def inside(cgroup: Path, *argv: str | Path) -> list[str | Path]:
    return ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', cgroup, *argv]


def serve_in(lab: Lab, cgroup: Path, servers: dict[str, Json], **tables: Json) -> None:
    lab.configure(servers, **tables)
    lab.supervisor = lab.spawn("serve", inside(cgroup, lab.binary, "serve"))
    eventually("the supervisor answers", lambda: lab.run("status").returncode == 0)
    eventually("the servers are ready", lambda: all(row["state"] == "ready" for row in lab.status()["servers"]))


def escaped_pid(lab: Lab) -> int:
    file = lab.dir / "escaped"
    pid = int(eventually("a process has escaped", lambda: file.exists() and file.read_text()))
    file.unlink()
    return pid


def trees_in(cgroup: Path) -> list[Path]:
    return [path for path in (cgroup / "servers").iterdir() if path.is_dir()]


def test_no_process_escapes_a_trees_cgroup_before_or_after_an_upgrade(lab: Lab) -> None:
    cgroup = delegated_cgroup(lab)
    serve_in(lab, cgroup, {"db": mock(ESCAPE)})
    first = escaped_pid(lab)
    lab.command("upgrade")
    lab.command("restart", "db")
    second = escaped_pid(lab)
    [tree] = trees_in(cgroup)
    assert not alive(first) and str(second) in (tree / "cgroup.procs").read_text().split()
    assert str(lab.supervisor.pid) in (cgroup / "supervisor/cgroup.procs").read_text().split()
    lab.command("evict", "db")
    assert not alive(second) and not trees_in(cgroup)


@pytest.mark.parametrize("with_watchdog", [False, True])
def test_a_killed_supervisors_cgroups_are_emptied(lab: Lab, with_watchdog: bool) -> None:
    cgroup = delegated_cgroup(lab)
    serve_in(lab, cgroup, {"db": mock(ESCAPE)})
    escaped, root, listed = escaped_pid(lab), lab.supervisor.pid, lab.state / "trees.json"
    eventually("the tree is listed", lambda: listed.exists() and "cgroup" in listed.read_text())
    if with_watchdog:
        [watchdog] = [pid for pid in descendants(root) if "watchdog" in Path(f"/proc/{pid}/comm").read_text()]
        lab.supervisor.send_signal(signal.SIGSTOP)
        signal_descendant(root, watchdog, signal.SIGKILL)
    lab.supervisor.kill()
    lab.supervisor.wait()
    if with_watchdog:
        lab.serve({})
    eventually("the tree and its cgroup are gone", lambda: not alive(escaped) and not trees_in(cgroup))


@pytest.mark.parametrize("why", ["it is not delegated", "another process is in it"])
def test_a_cgroup_that_is_not_ours_is_left_as_it_is(lab: Lab, why: str) -> None:
    if why == "it is not delegated":
        cgroup = lab.cleanup.enter_context(new_cgroup(""))
    else:
        cgroup = delegated_cgroup(lab)
        lab.spawn("other", inside(cgroup, sys.executable, "-c", "import time; time.sleep(120)"))
        eventually("the other process is in it", (cgroup / "cgroup.procs").read_text)
    serve_in(lab, cgroup, {"db": mock()})
    assert not any(path.is_dir() for path in cgroup.iterdir())


async def test_without_delegation_a_burst_past_the_limit_still_kills_only_its_server(lab: Lab) -> None:
    cgroup = lab.cleanup.enter_context(new_cgroup("memory"))
    (cgroup / "memory.limit_in_bytes").write_text("200M")
    (cgroup / "memory.swappiness").write_text("0")
    serve_in(lab, cgroup, {"greedy": mock(), "neighbour": mock()}, fleet={"server_memory": "10MiB"})
    eventually("both are measured", lambda: all(row["memory_bytes"] for row in lab.status()["servers"]))
    neighbour = lab.server("neighbour")["pid"]
    async with Client(lab.url("greedy"), mode="legacy") as client:
        assert (await client.call_tool("grow", {"bytes": 400 << 20})).is_error

    [death] = eventually("the death is told", lambda: lab.events(kind="exited"))
    assert death["server"] == "greedy" and "memory ran out" in death["message"], death
    eventually("it is ready again", lambda: lab.server("greedy")["state"] == "ready")
    assert lab.server("neighbour")["pid"] == neighbour and not lab.events(kind="evicted")
