"""The supervisor as PID 1, as it is in a container."""

import subprocess
from pathlib import Path

import pytest

from lab import BINARY, TIMEOUT, Lab, descendants, eventually

IN_A_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]


def test_as_pid_1_it_reaps_orphans_and_stops_cleanly(lab: Lab) -> None:
    if subprocess.run([*IN_A_NAMESPACE, "true"], check=False).returncode != 0:
        pytest.skip("this account may not make a pid namespace")
    orphans = 'for _ in 1 2 3 4 5; do (env -i setsid true &); done; exec "$0" "$@"'
    mock = [str(BINARY.parent / "examples/mock-server"), f"--dir={lab.dir}", "--name=db"]
    lab.configure({"db": {"command": "sh", "args": ["-c", orphans, *mock]}})
    namespace = lab.spawn("serve", [*IN_A_NAMESPACE, BINARY, "serve"])
    lab.cleanup.callback(namespace.kill)
    eventually("it serves", lambda: lab.run("status").returncode == 0 and lab.server("db")["state"] == "ready")

    def children_with_zombies() -> set[str]:
        tasks = Path(f"/proc/{descendants(namespace.pid)[0]}/task")
        return {pid for task in tasks.glob("*/children") for pid in task.read_text().split()}

    eventually("only the server and the watchdog are left", lambda: len(children_with_zombies()) == 2)
    lab.command("stop")
    assert namespace.wait(TIMEOUT) == 0
