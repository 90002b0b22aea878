"""Incidents in which no process dies, staged side by side on real FastMCP servers with the default health settings.

Each must be flagged in time, `n` in the console must show its cause, and its end must be logged. `-s` prints the times.
"""

import json
import socketserver
import threading
import time
from collections.abc import Callable
from datetime import datetime

import anyio
import pytest
from mcp import Client

from lab import BINARY, CACHE, PROGRAMS, Json, Lab, eventually, free_port
from terminal import Terminal

pytestmark = pytest.mark.anyio

SHARING_A_BACKEND = ["billing", "orders", "stock", "tickets"]
# Each has its fault, its symptom, and words of the explanation.
ALONE = {
    "reports": ("slow", "slow", "took a median of 8"),
    "cache": ("leak", "memory_growth", "memory rose from"),
    "indexer": ("spin", "cpu_spin", "waited for a CPU"),
    "exports": ("stuck", "queueing", "max_in_flight = 1"),
}
BYSTANDER = "wiki"
# Memory is not judged in a server's first window.
WARM_UP = 60


class Backend:
    def __init__(self, lab: Lab) -> None:
        self.port = free_port()
        self.start()
        lab.cleanup.callback(self.stop)

    def start(self) -> None:
        self.server = socketserver.TCPServer(("127.0.0.1", self.port), socketserver.BaseRequestHandler, False)
        self.server.allow_reuse_address, self.server.request_queue_size = True, 64
        self.server.server_bind()
        self.server.server_activate()
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def stop(self) -> None:
        self.server.shutdown()
        self.server.server_close()


class Stage:
    """A supervisor, its console and its events."""

    def __init__(self, lab: Lab) -> None:
        self.lab, self.shared, steady = lab, Backend(lab), Backend(lab)
        ports = dict.fromkeys(SHARING_A_BACKEND, self.shared.port) | dict.fromkeys([*ALONE, BYSTANDER], steady.port)
        python, program = CACHE / "legacy/bin/python", PROGRAMS / "backend_server.py"
        self.servers: dict[str, Json] = {
            name: {"command": python, "args": [program, name, str(port)]} for name, port in ports.items()
        }
        self.servers["exports"]["max_in_flight"] = 1
        # The default budget is a share of the host's memory, and would decide whether the leak matters.
        lab.serve(self.servers, fleet={"max_memory": "4GiB"})
        eventually("all are ready", lambda: all(row["state"] == "ready" for row in lab.status()["servers"]))
        lab.spawn("events", [BINARY, "events", "--json", "--follow"])
        self.console, self.console_lock = Terminal(lab, [BINARY, "attach"]), threading.Lock()
        self.console.expect("all well")
        self.flagged_after: dict[str, float] = {}

    def events(self, **fields: str) -> list[Json]:
        events = [json.loads(line) for line in self.lab.log("events").split("\n")[:-1]]
        return [event for event in events if all(event.get(key) == value for key, value in fields.items())]

    def expect(self, server: str, kind: str, symptom: str) -> float:
        """Waits for an event, and gives its time."""
        what = f"{server} logs {kind} for {symptom}"
        found = eventually(what, lambda: self.events(server=server, kind=kind, reason=symptom), within=120)
        return datetime.fromisoformat(found[0]["at"]).timestamp()

    def expect_cause(self, server: str, *phrases: str) -> None:
        def is_shown() -> bool:
            self.console.press("n")
            time.sleep(0.3)
            screen = self.console.screen()
            why = " ".join(screen.partition(f"{server}: ")[2].partition("WHY")[2].replace("│", " ").split())
            return "all well" not in screen and all(phrase in why for phrase in phrases)

        with self.console_lock:
            eventually(f"`n` shows {phrases} for {server}", is_shown, within=30)

    def backend_outage(self) -> None:
        began = time.time()
        self.shared.stop()
        for name in SHARING_A_BACKEND:
            self.flagged_after[name] = self.expect(name, "at_risk", "errors") - began
        self.expect_cause("orders", "Connection refused", "billing, stock and tickets")
        self.shared.start()
        for name in SHARING_A_BACKEND:
            self.expect(name, "recovered", "errors")

    def fault_of(self, name: str) -> None:
        fault, symptom, words = ALONE[name]
        began, file = time.time(), self.lab.dir / f"{name}.fault"
        file.write_text(fault)
        self.flagged_after[name] = self.expect(name, "at_risk", symptom) - began
        self.expect_cause(name, words)
        file.unlink()
        self.expect(name, "recovered", symptom)


async def test_each_incident_is_flagged_explained_and_ended(lab: Lab) -> None:
    stage = Stage(lab)

    async def agent(server: str, name: str) -> None:
        async with Client(f"{lab.url(server)}?agent={name}") as client:
            for order in range(600):
                began = anyio.current_time()
                await client.call_tool("lookup", {"order": order})
                await anyio.sleep_until(began + 1)

    async def incident(second: float, play: Callable[..., None], *arguments: str) -> None:
        await anyio.sleep(second)
        await anyio.to_thread.run_sync(play, *arguments)

    async with anyio.create_task_group() as agents:
        for server in stage.servers:
            agents.start_soon(agent, server, f"user-of-{server}")
        agents.start_soon(agent, "exports", "second-in-line")
        async with anyio.create_task_group() as incidents:
            incidents.start_soon(incident, 5, stage.fault_of, "indexer")
            incidents.start_soon(incident, 10, stage.backend_outage)
            incidents.start_soon(incident, 15, stage.fault_of, "exports")
            # By now it has had the twenty calls that tell what is usual.
            incidents.start_soon(incident, 35, stage.fault_of, "reports")
            incidents.start_soon(incident, WARM_UP, stage.fault_of, "cache")
        agents.cancel_scope.cancel()

    print("".join(f"\n{name} was flagged after {seconds:.1f} s" for name, seconds in stage.flagged_after.items()))
    for name, seconds in stage.flagged_after.items():
        assert 0 < seconds <= (10 if name in SHARING_A_BACKEND else 90), stage.flagged_after
    expected = {(name, "errors") for name in SHARING_A_BACKEND} | {(name, one[1]) for name, one in ALONE.items()}
    # A wait of 31 s is longer than `queue_timeout`.
    expected.add(("exports", "refusing"))
    stage.expect("exports", "recovered", "refusing")
    assert {(event["server"], event["reason"]) for event in stage.events(kind="at_risk")} == expected
    stage.console.expect("all well")
