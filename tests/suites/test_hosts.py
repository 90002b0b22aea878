"""Three hosts behind a real sshd, one of them on the first release, seen from one laptop."""

import json
import signal
from dataclasses import dataclass

import pytest

from lab import BINARY, Json, Lab, eventually, toml
from mock_lab import MockLab
from released import released_binary
from sshd import start_sshd, trust_sshd
from terminal import Terminal

NAMES = ["prod-1", "prod-2", "prod-3"]


@dataclass
class Site:
    laptop: Lab
    hosts: list[MockLab]

    def breakers(self) -> list[str]:
        return [host.server("db")["breaker"]["state"] for host in self.hosts]

    def statuses(self, exits: int) -> dict[str, Json]:
        done = self.laptop.run("status", "--json", "--hosts", "all")
        assert done.returncode == exits, done
        return {host["name"]: host for host in json.loads(done.stdout)["hosts"]}


@pytest.fixture
def site(lab: Lab) -> Site:
    """Each host runs its own binary at both ends of its control socket, and prod-2's is the first release."""
    laptop = trust_sshd(lab, start_sshd(lab))
    hosts, tables = [], {}
    for name, binary in zip(NAMES, [BINARY, released_binary(), BINARY], strict=True):
        (lab.dir / name).mkdir()
        host = MockLab(lab.dir / name, binary)
        lab.cleanup.callback(host.close)
        host.serve({"api": host.mock("api"), "db": host.mock("db") | {"restart": {"attempts": 1}}})
        hosts.append(host)
        tables[name] = {"ssh": name, "remote_command": str(host.binary), "state_dir": str(host.state)}
    for host in hosts:
        host.command("probe", "db")
    laptop.config.touch(0o600)
    laptop.config.write_text(f"hosts = {toml(tables)}\n")
    return Site(laptop, hosts)


def test_one_key_finds_a_failing_server_which_is_tripped_everywhere_and_a_frozen_host_returns(site: Site) -> None:
    for host in site.hosts:
        host.set_faults("db", exit_at_start=1)
        assert host.run("restart", "db").returncode == 1
    console = Terminal(site.laptop, [BINARY, "--hosts", "all"])
    for name in NAMES:
        console.expect("db", name, "failed")
    console.press("n")
    console.expect("db on 3 of 3 hosts")
    console.press("m")
    console.expect("3 marked")
    console.press("T")
    console.expect("Trip db on prod-1, prod-2, prod-3?")
    console.press("y")
    eventually("it is held on all three", lambda: site.breakers() == ["held"] * 3)

    frozen = site.hosts[2].supervisor
    frozen.send_signal(signal.SIGSTOP)
    try:
        site.hosts[0].command("reset", "db")
        console.expect("db", "prod-1", "closed")
        statuses = site.statuses(exits=1)
        assert "10s" in statuses["prod-3"]["error"] and statuses["prod-2"]["status"]["servers"], statuses
        console.expect("1 host lost")
        console.expect("db", "prod-3", "s ago", "held")
    finally:
        frozen.send_signal(signal.SIGCONT)
    console.expect("1 host lost", shown=False)
    console.expect("● live")
    site.hosts[2].command("reset", "db")
    console.expect("db", "prod-3", "closed")
    console.press("q")
    console.expect("exit=0")


def test_an_upgrade_goes_host_by_host_and_takes_the_first_release_along(site: Site) -> None:
    site.hosts[1].install(BINARY)
    said = site.laptop.command("upgrade", "--hosts", "all")
    assert [line.split()[0] for line in said.splitlines()] == NAMES, said
    assert [host["status"]["generation"] for host in site.statuses(exits=0).values()] == [2, 2, 2]


def test_a_host_that_lacks_the_binary_or_refuses_the_key_says_so(lab: Lab) -> None:
    laptop = trust_sshd(lab, start_sshd(lab))
    laptop.config.touch(0o600)
    laptop.config.write_text(f"hosts = {toml({'bare': {'ssh': 'bare', 'remote_command': 'mcpwarden-elsewhere'}})}\n")
    done = laptop.run("status", "--hosts", "all")
    assert done.returncode == 1 and "not found on bare" in done.stderr and "`remote_command`" in done.stderr, done

    (lab.dir / "user_key.pub").write_text("")
    done = laptop.run("status", "--hosts", "all")
    assert done.returncode == 1 and "Permission denied" in done.stderr and "`ssh bare`" in done.stderr, done
