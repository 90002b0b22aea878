"""The .deb, the image that the Containerfile makes of it, and the manifest that runs the image."""

import json
import shlex
from collections.abc import Iterator
from pathlib import PurePath
from urllib.parse import urlsplit

import pytest

from machine.conftest import INSTALL
from machine.qemu import Machine
from machine.service import Service, mock
from raw_agents import MODERN
from released import PROJECT

MOCK = '[servers.mock]\ncommand = "mock-server"\nargs = ["--dir=/tmp", "--name=mock"]\n'
ECHO = """mcpwarden call mock echo '{"text": "here"}'"""


def test_the_deb_starts_nothing_and_its_units_are_sound(system: Service) -> None:
    machine = system.machine
    # A test of containers may have left the account a session.
    machine.run("loginctl disable-linger mcpwarden; systemctl stop user@$(id -u mcpwarden)")
    machine.run("dpkg --purge mcpwarden; userdel mcpwarden; rm -rf /etc/mcpwarden /var/lib/mcpwarden")
    assert "upgrade" not in machine.run(INSTALL)
    assert (system.property("ActiveState"), system.property("UnitFileState")) == ("inactive", "disabled")
    assert machine.run("stat --format='%U %G %a' /etc/mcpwarden") == "root mcpwarden 750"
    assert not machine.run("systemd-analyze verify mcpwarden.service 2>&1")
    assert not machine.run(f"{Service.user(machine).as_owner} systemd-analyze --user verify mcpwarden.service 2>&1")


def test_a_newer_deb_prints_a_command_that_upgrades_and_keeps_the_servers(system: Service) -> None:
    machine = system.machine
    system.start({"db": mock()})
    supervisor, db = system.property("MainPID"), system.server("db")["pid"]
    [advice] = [line for line in machine.run(INSTALL).splitlines() if line.endswith(" upgrade")]
    assert machine.run(f"readlink /proc/{supervisor}/exe") == "/usr/bin/mcpwarden (deleted)"

    machine.run(f"cd /root; {advice}")
    assert machine.run(f"readlink /proc/{supervisor}/exe") == "/usr/bin/mcpwarden"
    assert system.server("db")["pid"] == db


def test_removing_the_deb_stops_the_service_and_keeps_its_data(system: Service) -> None:
    machine = system.machine
    system.start({"db": mock()})
    system.control("enable")
    db = system.server("db")["pid"]
    system.command("trip", "db", "--reason", "still-held")
    try:
        machine.run("dpkg --remove mcpwarden")
        assert not machine.succeeds(f"[ -e /proc/{db} ] || pgrep --uid mcpwarden")
        assert not machine.run("find /etc/systemd -name 'mcpwarden*'")
        assert system.property("LoadState") == "not-found"
    finally:
        machine.run(INSTALL)
    system.control("start")
    assert "still-held" in system.command("status", "db")


@pytest.fixture(scope="module")
def image(machine: Machine) -> None:
    machine.run("podman image exists base || podman import --quiet /srv/base.tar localhost/base")
    arguments = "--build-arg BASE=localhost/base --build-arg RUNTIMES="
    machine.run(f"podman build --network=none --layers=false {arguments} --tag mcpwarden /srv/project")


@pytest.fixture
def podman(machine: Machine, image: None) -> Iterator[Machine]:
    yield machine
    print(machine.attempt("podman ps --all; podman logs --names --tail=30 $(podman ps --all --quiet) 2>&1").stdout)
    machine.run("podman pod rm --all --force --time=0; podman rm --all --force --time=0; podman volume rm --all")


def test_the_image_serves_as_pid_1_and_stops_cleanly(podman: Machine) -> None:
    podman.write(PurePath("/srv/config.toml"), MOCK)
    volume = "/srv/config.toml:/etc/mcpwarden/config.toml:ro"
    podman.run(f"podman run --detach --network=none --name mcpwarden --volume {volume} mcpwarden")
    podman.wait_until("podman exec mcpwarden mcpwarden status")
    assert podman.run(f"podman exec mcpwarden {ECHO}") == "here"
    assert podman.run("podman top mcpwarden pid,user,comm").splitlines()[1].split() == ["1", "mcpwarden", "mcpwarden"]

    podman.run("podman stop mcpwarden")
    assert podman.run("podman inspect --format={{.State.ExitCode}} mcpwarden") == "0"


def test_a_configmap_as_the_kubelet_mounts_it_is_accepted_only_while_nobody_can_write_it(podman: Machine) -> None:
    # podman gives a ConfigMap plain files. The kubelet gives it links, in a folder of mode 2777.
    podman.write(PurePath("/srv/map/..2026/config.toml"), MOCK)
    podman.run("cd /srv/map; ln -sfn ..2026 ..data; ln -sf ..data/config.toml; chgrp -R 7433 .; chmod 2777 .")

    def check(mount: str) -> str:
        done = podman.attempt(
            f"podman run --rm --network=none --volume /srv/map:/etc/mcpwarden:{mount} mcpwarden check"
        )
        return done.stderr if done.returncode else "accepted"

    assert check("ro") == "accepted"
    assert "/etc/mcpwarden is writable by any account" in check("rw")
    podman.run("cd /srv/map; rm config.toml; cp ..data/config.toml .")
    assert "/etc/mcpwarden is writable by any account" in check("ro")


def list_tools_as_the_agent(podman: Machine) -> str:
    """Asks at the agent's own MCP_URL. The image has no HTTP client but bash."""
    url = urlsplit(podman.run("podman exec agents-pod-agent sh -c 'echo $MCP_URL'"))
    meta = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta}})
    head = [
        f"POST {url.path}?{url.query} HTTP/1.1",
        f"Host: {url.netloc}",
        "Connection: close",
        "Accept: application/json, text/event-stream",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        f"MCP-Protocol-Version: {MODERN}",
        "Mcp-Method: tools/list",
    ]
    script = f'exec 3<>/dev/tcp/{url.hostname}/{url.port}; printf %s "$0" >&3; cat <&3'
    request = "\r\n".join([*head, "", body])
    return podman.run(shlex.join(["podman", "exec", "agents-pod-agent", "bash", "-c", script, request]))


def test_the_manifests_agent_reaches_a_server_and_its_probes_pass_while_another_fails(podman: Machine) -> None:
    # This image has no `uvx`, so the manifest's own server is the one that fails.
    added = "".join(f"    {line}\n" for line in MOCK.splitlines())
    manifest = (PROJECT / "deploy/kubernetes/agents.yaml").read_text()
    podman.write(PurePath("/srv/agents.yaml"), manifest.replace("    [servers.time]", f"{added}    [servers.time]"))
    podman.run("podman kube play --network=none /srv/agents.yaml")
    podman.wait_until("podman inspect --format={{.State.Health.Status}} agents-pod-mcpwarden | grep -qx healthy")

    status = json.loads(podman.run("podman exec agents-pod-mcpwarden mcpwarden status --json"))
    assert {row["name"]: row["state"] == "ready" for row in status["servers"]} == {"mock": True, "time": False}
    assert "mock__echo" in list_tools_as_the_agent(podman)
    podman.run("podman exec agents-pod-mcpwarden mcpwarden reload")
    podman.run("podman kube down /srv/agents.yaml")
