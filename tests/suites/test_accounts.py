"""Other accounts on the host, as the kernel identifies them. Only root can take on their ids."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from lab import BINARY, TIMEOUT, Lab, eventually

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run commands as other accounts")

# Each is a uid and a gid that no real account has.
OPERATOR, VIEWER, STRANGER = 61001, 61002, 61003
LAST_WORDS = "row 17 belongs to a customer"


@pytest.fixture
def public(lab: Lab) -> Iterator[Path]:
    """A folder that all may enter, with the binary, and the socket of a supervisor whose one server crashes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(BINARY, folder)
        script = lab.dir / "crash.sh"
        script.write_text(f"echo {LAST_WORDS} >&2; exit 3")
        control = {"socket": folder / "control", "operators": str(OPERATOR), "viewers": str(VIEWER)}
        lab.serve({"db": {"command": "sh", "args": [script], "restart": {"attempts": 2}}}, control=control)
        eventually("the server has failed", lambda: lab.server("db")["state"] == "failed")
        yield folder


def run_as(account: int, public: Path, command: str) -> subprocess.CompletedProcess[str]:
    argv = [str(public / BINARY.name), "--socket", str(public / "control"), *command.split()]
    return subprocess.run(
        argv, user=account, group=account, extra_groups=[], env={}, capture_output=True, text=True, timeout=TIMEOUT
    )


def test_each_group_may_do_its_part_and_no_more(lab: Lab, public: Path) -> None:
    commands = ["status", "logs db", "trip db", "reload", "upgrade", "stop"]
    for account, allowed in [(STRANGER, 0), (VIEWER, 1), (OPERATOR, 3)]:
        statuses = [run_as(account, public, command).returncode for command in commands]
        assert statuses == [0] * allowed + [1] * (len(commands) - allowed), account

    assert [event["by"] for event in lab.events(kind="breaker_held")] == [f"uid {OPERATOR}"]
    assert lab.status()["generation"] == 1


def test_a_viewer_learns_that_a_server_crashed_but_not_what_it_printed(public: Path) -> None:
    for command in ["status db", "status --json", "events", "report", "report --json"]:
        assert LAST_WORDS in run_as(OPERATOR, public, command).stdout, command
        seen = run_as(VIEWER, public, command).stdout
        assert "db" in seen and LAST_WORDS not in seen, seen

    assert "status 3" in json.loads(run_as(VIEWER, public, "status --json").stdout)["servers"][0]["last_error"]


@pytest.mark.parametrize("removed", ["users", "socket"])
def test_a_reload_that_takes_an_accounts_access_away_ends_its_connection(lab: Lab, public: Path, removed: str) -> None:
    gateway = {"socket": public / "agents", "users": str(STRANGER)}
    lab.configure({}, gateway=gateway)
    lab.command("reload")
    argv = [str(public / BINARY.name), "--socket", str(public / "agents"), "connect"]
    with subprocess.Popen(
        argv, user=STRANGER, group=STRANGER, extra_groups=[], env={}, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as agent:

        def is_served() -> bool:
            assert agent.stdin and agent.stdout
            os.write(agent.stdin.fileno(), b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
            return b'"result"' in agent.stdout.readline()

        assert is_served()
        lab.command("reload")
        assert is_served()
        lab.configure({}, gateway={} if removed == "socket" else {"socket": gateway["socket"]})
        lab.command("reload")
        eventually("it is closed", lambda: "closed 1 connection" in lab.command("events"))
        assert not is_served()
