import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from lab import MOCK_SERVER
from machine.qemu import HERE, Machine, booted, connected
from machine.service import USER_ID, Service
from released import PROJECT, TARGET

# The base image is packed before the .deb is installed, so that the Containerfile meets a system without it.
PREPARE = f"""
[ ! -e /srv/base.tar ] || exit 0
systemctl is-system-running --wait || true
make-base-image
useradd --create-home --uid {USER_ID} user
loginctl enable-linger user
systemctl start user@{USER_ID}
"""
INSTALL = "dpkg --install /srv/project/target/packages/mcpwarden.deb"


def deb() -> Path:
    if given := os.environ.get("MCPWARDEN_DEB"):
        return PROJECT / given
    found = list(TARGET.glob("packages/*.deb"))
    assert len(found) == 1, f"run deploy/packages/build first, or name a .deb in MCPWARDEN_DEB; found {found}"
    return found[0]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The first test also waits for the machine to be made and booted, and each command has a timeout of its own."""
    for item in items:
        if item.path.parent == HERE:
            item.add_marker(pytest.mark.timeout(0))


@pytest.fixture(scope="session")
def machine(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Machine]:
    """One machine serves all the tests. It has the .deb installed, and an account named `user`."""
    files = {
        "usr/local/bin/mock-server": MOCK_SERVER,
        "usr/local/bin/make-base-image": HERE / "make-base-image",
        "srv/project/target/packages/mcpwarden.deb": deb(),
        "srv/project/Containerfile": PROJECT / "Containerfile",
        "srv/project/.containerignore": PROJECT / ".containerignore",
    }
    with ExitStack() as cleanup:
        if running := os.environ.get("MCPWARDEN_MACHINE"):
            folder = Path(running)
        else:
            folder = tmp_path_factory.mktemp("machine")
            cleanup.enter_context(booted(folder))
        machine = cleanup.enter_context(connected(folder))
        if not machine.succeeds("[ -e /usr/bin/mcpwarden ]"):
            machine.receive(files)
            machine.run(PREPARE)
            machine.run(INSTALL)
        yield machine


@pytest.fixture(autouse=True)
def journal(machine: Machine) -> Iterator[None]:
    """Prints what systemd and the kernel logged during a test, which pytest shows if it has failed."""
    began = machine.run("date +%s")
    yield
    print(machine.run(f"journalctl --since=@{began} --no-hostname | grep -v qemu-ga | tail -60 | cut -c-240"))


@pytest.fixture
def system(machine: Machine) -> Iterator[Service]:
    with closing(Service.system(machine)) as service:
        yield service


@pytest.fixture(params=["system", "user"])
def service(machine: Machine, request: pytest.FixtureRequest) -> Iterator[Service]:
    with closing(Service.system(machine) if request.param == "system" else Service.user(machine)) as service:
        yield service
