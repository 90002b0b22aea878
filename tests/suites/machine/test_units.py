"""Both units under real systemd, and the cgroups that it delegates."""

import pytest

from machine.service import MIB, Service, mock

# It leaves its session, its environment and its parent at once, so only a cgroup can hold it.
ESCAPE = """(setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >escaped; exec sleep 600' &); exec "$@" """


def escaped_pid(service: Service) -> int:
    file = service.state / "escaped"
    service.machine.wait_until(f"[ -s {file} ]")
    return int(service.machine.run(f"cat {file}; rm {file}"))


def test_a_unit_starts_reloads_upgrades_and_stops(service: Service) -> None:
    machine = service.machine
    service.machine.write(service.config.with_name("environment"), "GREETING=from-the-file\n")
    servers = {"db": mock(env={"GREETING": "${GREETING}"})}
    service.start(servers, "WatchdogSec=6")
    supervisor, db = service.property("MainPID"), service.server("db")["pid"]
    assert "GREETING=from-the-file" in machine.run(f"cat /proc/{db}/environ")

    service.configure(servers | {"added": mock()})
    service.control("reload")
    added = service.ready("added")["pid"]
    service.command("upgrade")
    last_ping = f"{service.systemctl} show --value --property=WatchdogTimestampMonotonic mcpwarden"
    machine.wait_until(f"[ $({last_ping}) != {machine.run(last_ping)} ]")
    assert (service.property("MainPID"), service.property("ActiveState")) == (supervisor, "active")
    assert service.server("db")["pid"] == db and not service.events("warning")

    service.control("stop")
    assert service.property("Result") == "success"
    assert not machine.succeeds(f"[ -e /proc/{db} ] || [ -e /proc/{added} ]")


def test_a_wrong_config_fails_the_unit_once(service: Service) -> None:
    service.machine.write(service.config, "[fleet]\nmax_memroy = 1\n")
    assert not service.machine.succeeds(f"{service.systemctl} start mcpwarden")
    assert (service.property("SubState"), service.property("ExecMainStatus")) == ("failed", "2")


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_supervisor_that_dies_or_hangs_is_restarted_with_its_holds_and_cgroups(service: Service, signal: str) -> None:
    service.start({"db": mock(ESCAPE), "held": mock()}, "WatchdogSec=6")
    escaped, supervisor = escaped_pid(service), service.property("MainPID")
    service.command("trip", "held", "--reason", "still-held")
    service.control(f"kill --kill-whom=main --signal={signal}")

    service.machine.wait_until_gone(escaped)
    service.machine.wait_until(f"{service.systemctl} is-active --quiet mcpwarden")
    assert service.property("MainPID") != supervisor
    assert service.cgroup_of(service.ready("db")["pid"]).parent.name == "servers"
    assert "still-held" in service.command("status", "held")


def test_a_tree_has_a_cgroup_with_limits_and_nothing_outlives_it(service: Service) -> None:
    machine = service.machine
    service.start({"db": mock(ESCAPE, memory_limit="50MiB")}, "MemoryMax=400M", "TasksMax=80")
    escaped, db = escaped_pid(service), service.server("db")["pid"]
    tree = service.cgroup_of(db)
    assert service.cgroup_of(escaped) == tree
    assert service.cgroup_of(int(service.property("MainPID"))) == tree.parent.with_name("supervisor")

    # systemd sets the unit's cgroup up again at each reload of its own.
    machine.run(f"{service.systemctl} daemon-reload")
    limits = machine.run(f"cd {tree}; cat memory.max ../memory.max ../pids.max /proc/{db}/oom_score_adj")
    assert list(map(int, limits.split())) == [100 * MIB, 350 * MIB, 70, 1000]

    service.command("evict", "db")
    assert not machine.succeeds(f"[ -e /proc/{escaped} ] || [ -e {tree} ]")


def test_a_burst_past_the_units_memory_kills_only_its_server(service: Service) -> None:
    service.start({"greedy": mock(), "neighbour": mock()}, "MemoryMax=400M")
    supervisor, neighbour = service.property("MainPID"), service.server("neighbour")["pid"]
    assert service.grow("neighbour", 20)
    for burst in 1, 2:
        greedy = service.ready("greedy")["pid"]
        assert not service.grow("greedy", 600)
        service.machine.wait_until_gone(greedy)
        deaths = service.events("exited")
        assert len(deaths) == burst and deaths[-1]["server"] == "greedy", deaths
        assert "ran out of memory" in deaths[-1]["message"]

    service.ready("greedy")
    assert service.command("call", "greedy", "echo", '{"text": "back"}') == "back"
    assert (service.property("MainPID"), service.server("neighbour")["pid"]) == (supervisor, neighbour)
    assert not [event for event in service.events("evicted") if event["server"] == "neighbour"]


def test_a_burst_past_twice_a_servers_limit_kills_its_whole_tree(system: Service) -> None:
    system.start({"db": mock(ESCAPE, memory_limit="30MiB")})
    escaped = escaped_pid(system)
    assert not system.grow("db", 200)
    system.machine.wait_until_gone(escaped)
    assert "ran out of memory" in system.events("exited")[0]["message"]


def test_files_in_a_tmpfs_count_as_a_trees_memory(system: Service) -> None:
    system.start({"db": mock('exec 3>/dev/shm/held; rm /dev/shm/held; head -c 40M /dev/zero >&3; exec "$@"')})
    system.ready("db", above_bytes=40 * MIB)


def test_a_server_that_takes_every_process_leaves_the_supervisor_its_own(system: Service) -> None:
    fork = '(for _ in $(seq 200); do sleep 600 & done; : >unlimited) >/dev/null 2>&1 </dev/null; exec "$@"'
    system.start({"neighbour": mock()}, "TasksMax=80")
    neighbour = system.server("neighbour")["pid"]
    system.configure({"neighbour": mock(), "forker": mock(fork)})
    system.control("reload")
    system.machine.wait_until(f"grep -q 'max [1-9]' {system.cgroup_of(neighbour).parent}/pids.events")

    assert system.command("call", "neighbour", "echo", '{"text": "here"}') == "here"
    system.command("drain", "forker")
    assert not system.machine.succeeds(f"[ -e {system.state}/unlimited ] || pgrep --uid mcpwarden --exact sleep")
    assert system.server("neighbour")["pid"] == neighbour and not system.events("warning")
