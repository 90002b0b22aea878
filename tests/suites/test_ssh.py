"""Operating through a real sshd, on a loopback port with throwaway keys and its own config."""

import getpass
import json
import select
import socket
import threading
from contextlib import suppress

import pytest

from lab import BINARY, PYTHON_BIN, TIMEOUT, Lab, eventually
from sshd import HOST, script, start_sshd, trust_sshd
from terminal import Terminal


class Wire:
    """The network between ssh and sshd, which can be cut, or go silent."""

    def __init__(self, far_port: int) -> None:
        self.far_port, self.state = far_port, "up"
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self.carry, args=[self.listener.accept()[0]], daemon=True).start()

    def carry(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.far_port)) as far:
            forgotten = False
            while self.state != "cut":
                readable = select.select([near, far], [], [], 0.05)[0]
                forgotten |= self.state == "silent"
                for source in readable:
                    if not (data := source.recv(65536)):
                        return
                    if not forgotten:
                        (far if source is near else near).sendall(data)

    def close(self) -> None:
        self.state = "cut"
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


@pytest.fixture
def wire(lab: Lab) -> Wire:
    """Starts the far host."""
    lab.serve({"clock": {"command": PYTHON_BIN / "mcp-server-time", "start": "lazy"}})
    wire = Wire(start_sshd(lab))
    lab.cleanup.callback(wire.close)
    return wire


@pytest.fixture
def laptop(lab: Lab, wire: Wire) -> Lab:
    return trust_sshd(lab, wire.port)


def breaker(lab: Lab) -> str:
    return str(lab.server("clock")["breaker"]["state"])


@pytest.mark.parametrize(
    "argv", [["ssh", "-t", HOST, "mcpwarden", "attach"], [str(BINARY), "--ssh", HOST, "attach"]], ids=["-t", "--ssh"]
)
def test_the_console_trips_and_resets_by_key(lab: Lab, laptop: Lab, argv: list[str]) -> None:
    console = Terminal(laptop, argv)
    console.expect("clock")
    console.confirm("T")
    eventually("it is held", lambda: breaker(lab) == "held")
    console.expect("clock", "held")
    console.confirm("R")
    eventually("it is closed", lambda: breaker(lab) == "closed")
    console.press("q")
    console.expect("exit=0")
    assert lab.events(kind="breaker_held", by=getpass.getuser())


@pytest.mark.parametrize("fault", ["cut", "silent"])
def test_on_a_lost_link_it_keeps_its_frame_refuses_actions_and_comes_back(
    lab: Lab, wire: Wire, laptop: Lab, fault: str
) -> None:
    console = Terminal(laptop, [BINARY, "--ssh", HOST, "attach"])
    console.expect("clock")
    wire.state = fault
    console.expect("disconnected")
    assert console.shows("clock")
    console.confirm("T")

    wire.state = "up"
    lab.command("probe", "clock")
    console.expect("clock", "ready")
    assert not lab.events(kind="breaker_held")
    console.confirm("T")
    eventually("it is held", lambda: breaker(lab) == "held")


def test_an_unknown_host_key_is_asked_about_on_the_terminal(laptop: Lab) -> None:
    (laptop.dir / "known_hosts").write_text("")
    console = Terminal(laptop, [BINARY, "--ssh", HOST, "attach"])
    console.expect("continue connecting")
    console.press("yes", "Enter")
    console.expect("clock")


def test_commands_work_and_their_text_never_meets_a_shell(lab: Lab, laptop: Lab) -> None:
    reason = f"it's $(touch {lab.dir}/ran); `done`"
    laptop.command("--ssh", HOST, "trip", "clock", "--reason", reason)
    status = json.loads(laptop.command("status", "--json", "--ssh", HOST))
    assert status["servers"][0]["breaker"]["hold"]["reason"] == reason

    odd = lab.dir / "a b; touch ran"
    odd.symlink_to(lab.state)
    assert "clock" in laptop.command("--ssh", HOST, "--state-dir", str(odd), "status")
    assert not (lab.dir / "ran").exists()

    laptop.command("--ssh", HOST, "upgrade")
    assert lab.status()["generation"] == 2
    laptop.command("--ssh", HOST, "stop")
    assert lab.supervisor.wait(TIMEOUT) == 0


def test_each_way_to_miss_the_supervisor_names_its_remedy(lab: Lab, wire: Wire, laptop: Lab) -> None:
    def complaint(program: str) -> str:
        done = laptop.run("--ssh", HOST, "--remote-command", program, "status")
        assert done.returncode == 1 and not done.stdout, done
        return done.stderr

    missing = complaint("mcpwarden-elsewhere")
    assert "not found" in missing and "--remote-command" in missing

    later = script(lab.dir / "later", """echo '{"mcpwarden":99,"version":"9.0.0"}'; cat""")
    mismatch = complaint(str(later))
    assert "9.0.0" in mismatch and "--remote-command" in mismatch

    assert "no supervisor is running" in complaint(f"mcpwarden --state-dir {lab.dir}/empty")

    wire.state = "cut"
    assert f"could not connect to {HOST}" in complaint("mcpwarden")
