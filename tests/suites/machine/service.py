"""A supervisor in the machine, under one of the units that the .deb installs."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from lab import Json, Table, toml
from machine.qemu import Machine

MIB = 1 << 20
USER_ID = 1000


def mock(script: str = 'exec "$@"', **keys: object) -> Json:
    arguments = ["-c", script, "sh", "mock-server", "--dir=.", "--name=mock"]
    return {"command": "sh", "args": arguments, "stop_grace": "300ms", **keys}


def run_as(account: str, home: str, *variables: str) -> str:
    """Gives the words that run a command as this account, more cheaply than a login."""
    words = f"setpriv --reuid={account} --regid={account} --init-groups env -C {home} HOME={home}"
    return " ".join([words, *variables])


@dataclass
class Service:
    machine: Machine
    # These words go before a command, to run it as the supervisor's account.
    as_owner: str
    systemctl: str
    config: PurePath
    state: PurePath
    overrides: PurePath

    @classmethod
    def system(cls, machine: Machine, account: str = "mcpwarden") -> "Service":
        home = "/root" if account == "root" else "/var/lib/mcpwarden"
        config, state = PurePath("/etc/mcpwarden/config.toml"), PurePath("/var/lib/mcpwarden/state")
        as_owner = run_as(account, home, f"MCPWARDEN_STATE_DIR={state}")
        return cls(machine, as_owner, "systemctl", config, state, PurePath("/run/systemd/system/mcpwarden.service.d"))

    @classmethod
    def user(cls, machine: Machine) -> "Service":
        home = PurePath("/home/user")
        as_owner = run_as("user", str(home), f"XDG_RUNTIME_DIR=/run/user/{USER_ID}")
        config, state = home / ".config/mcpwarden/config.toml", home / ".local/state/mcpwarden"
        overrides = PurePath("/run/systemd/user/mcpwarden.service.d")
        return cls(machine, as_owner, f"{as_owner} systemctl --user", config, state, overrides)

    def configure(self, servers: Mapping[str, Table], **tables: Table) -> None:
        # An emulated server is slow, and the default budget under a small MemoryMax would have room for none.
        fleet = {"server_memory": "10MiB", **tables.pop("fleet", {})}
        everything = {"fleet": fleet, "defaults": {"cwd": str(self.state)}, **tables, "servers": servers}
        self.machine.write(self.config, "".join(f"{name} = {toml(table)}\n" for name, table in everything.items()))

    def start(self, servers: Mapping[str, Table], *settings: str, **tables: Table) -> None:
        """Starts the unit with these settings added to it, and waits for its servers."""
        self.configure(servers, **tables)
        self.machine.write(self.overrides / "test.conf", "\n".join(["[Service]", *settings, ""]))
        self.machine.run(f"{self.systemctl} daemon-reload; {self.systemctl} start mcpwarden")
        for name in servers:
            self.ready(name)

    def control(self, verb: str) -> None:
        self.machine.run(f"{self.systemctl} {verb} mcpwarden")

    def property(self, name: str) -> str:
        return self.machine.run(f"{self.systemctl} show --value --property={name} mcpwarden")

    def line(self, *arguments: str) -> str:
        return f"{self.as_owner} mcpwarden {shlex.join(arguments)}"

    def command(self, *arguments: str) -> str:
        return self.machine.run(self.line(*arguments))

    def server(self, name: str) -> Json:
        return dict(next(row for row in json.loads(self.command("status", "--json"))["servers"] if row["name"] == name))

    def ready(self, name: str, above_bytes: int = 0) -> Json:
        """Waits until a server is ready, and has been measured at more than this size."""
        for _ in range(60):
            row = self.server(name)
            if row["state"] == "ready" and (row["memory_bytes"] or 0) > above_bytes:
                return row
            # The machine's clock all but stands while it is kept busy.
            self.machine.run("sleep 0.5")
        raise AssertionError(f"{name} is not ready with more than {above_bytes} bytes: {row}")

    def events(self, kind: str) -> list[Json]:
        return [
            event for event in map(json.loads, self.command("events", "--json").splitlines()) if event["kind"] == kind
        ]

    def grow(self, name: str, mebibytes: int) -> bool:
        """Has a mock server take more memory, and says whether it answered."""
        return self.machine.succeeds(self.line("call", name, "grow", json.dumps({"bytes": mebibytes * MIB})))

    def cgroup_of(self, pid: int) -> PurePath:
        return PurePath("/sys/fs/cgroup" + self.machine.run(f"cat /proc/{pid}/cgroup").removeprefix("0::"))

    def close(self) -> None:
        """Prints the events, which pytest shows if the test has failed, and leaves nothing for the next test."""
        print(self.machine.attempt(self.line("events")).stdout)
        self.machine.run(f"{self.systemctl} stop mcpwarden || true; rm -rf {self.state} {self.config} {self.overrides}")
