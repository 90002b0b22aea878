"""Servers in real podman's containers, as root and rootless."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import pytest

from lab import Json
from machine.qemu import Machine
from machine.service import MIB, Service

# It outlives its stdin and SIGTERM, as does any first process of a container that has no handler.
STUBBORN = "mock-server --dir=/tmp --name=mock; exec sleep 600"


def container(*options: str) -> Json:
    arguments = ["run", "--interactive", "--network=none", *options, "localhost/base", "sh", "-c", STUBBORN]
    return {"command": "podman", "args": arguments, "stop_grace": "300ms"}


def podman(service: Service, arguments: str) -> str:
    return service.machine.run(f"{service.as_owner} podman {arguments}")


def containers(service: Service) -> list[int]:
    """Gives the first process of each container, which is 0 for one that has stopped and not been removed."""
    return list(map(int, podman(service, "ps --all --format={{.Pid}}").split()))


def as_root(machine: Machine) -> Service:
    service = Service.system(machine, "root")
    machine.write(service.overrides / "root.conf", "[Service]\nUser=root\n")
    return service


def as_the_debs_account(machine: Machine) -> Service:
    """Sets the account up as docs/systemd.md says."""
    machine.run("usermod --add-subuids 200000-265535 --add-subgids 200000-265535 mcpwarden")
    # systemd gives this folder to whichever account the unit last ran as.
    machine.run("mkdir -p /var/lib/mcpwarden; chown -R mcpwarden: /var/lib/mcpwarden")
    uid = machine.run("id -u mcpwarden")
    machine.run(f"loginctl enable-linger mcpwarden; systemctl start user@{uid}")
    service, runtime = Service.system(machine), f"XDG_RUNTIME_DIR=/run/user/{uid}"
    drop_in = f"[Unit]\nWants=user@{uid}.service\nAfter=user@{uid}.service\n[Service]\nEnvironment={runtime}\n"
    machine.write(service.overrides / "podman.conf", drop_in)
    return replace(service, as_owner=f"{service.as_owner} {runtime}")


@pytest.fixture(params=[as_root, Service.user, as_the_debs_account])
def service(machine: Machine, request: pytest.FixtureRequest) -> Iterator[Service]:
    service: Service = request.param(machine)
    podman(service, f"image exists base || {service.as_owner} podman import --quiet /srv/base.tar localhost/base")
    # This ends rootless podman's pause process, so that the first server has to start it, as after a boot.
    podman(service, "system migrate")
    with closing(service):
        yield service
    podman(service, "rm --all --force --time=0")
    podman(service, "system migrate")


def test_a_container_is_measured_and_removed_without_harm_to_its_neighbour(service: Service) -> None:
    service.start({"first": container()})
    [first] = containers(service)
    service.configure({"first": container(), "second": container("--rm")})
    service.control("reload")
    service.ready("second")
    [second] = set(containers(service)) - {first}

    before = service.server("first")["memory_bytes"]
    assert service.grow("first", 60)
    service.ready("first", above_bytes=before + 40 * MIB)
    assert service.machine.run(f"cat /proc/{first}/oom_score_adj") == "1000"

    service.command("upgrade")
    service.command("evict", "first")
    assert containers(service) == [second] and not service.machine.succeeds(f"[ -e /proc/{first} ]")
    assert service.command("call", "second", "echo", '{"text": "here"}') == "here"
    assert not service.events("warning") and not service.events("exited")

    service.control("stop")
    assert not containers(service) and not service.machine.succeeds(f"[ -e /proc/{second} ]")
    assert service.property("Result") == "success"


def test_a_killed_supervisors_container_is_removed(service: Service) -> None:
    service.start({"boxed": container()}, "Restart=no")
    [init] = containers(service)
    service.control("kill --kill-whom=main --signal=KILL")
    service.machine.wait_until(f"{service.systemctl} is-failed --quiet mcpwarden")
    assert not containers(service) and not service.machine.succeeds(f"[ -e /proc/{init} ]")


def test_the_next_supervisor_removes_a_container_that_outlived_the_whole_unit(service: Service) -> None:
    service.start({"boxed": container()})
    [init] = containers(service)
    service.machine.wait_until(f"grep -q '\"pid\":{init},' {service.state}/trees.json")
    service.control("kill --signal=KILL")
    service.machine.wait_until_gone(init)
    service.machine.wait_until(f"{service.systemctl} is-active --quiet mcpwarden")
    service.ready("boxed")
    assert len(containers(service)) == 1
