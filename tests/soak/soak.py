#!/usr/bin/env python3
"""Mixed traffic on fifty servers, under faults. The first half would show a leak; the second adds upgrades and kills.

Servers named `calm` get no fault, so a call to one may fail only around a SIGKILL of the supervisor.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from soak_fleet import BREAKABLE, CALM, FAULTY, HELD, Fleet
from soak_history import Period, differences
from soak_traffic import Agent, BridgeWire, HttpWire, Record, Wire

UPGRADES_AND_KILLS_A_MINUTE = 5
# An agent learns that its connection is dead only by using it.
SECONDS_TO_NOTICE_A_KILL = 2
HEAP_SLACK_KIB = 3072
# Statistics, caches and the allocator take about this long to fill, and a shorter run must allow for that.
SECONDS_TO_WARM_UP = 360
COLD_HEAP_SLACK_KIB = 16384
WARM_UP_SHARE = 0.6


class Soak:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.records: list[Record] = []
        self.outages: list[tuple[float, float]] = []
        self.periods: list[Period] = []
        self.done = Counter[str]()
        self.problems: list[str] = []

    @contextmanager
    def traffic(self, name: str) -> Iterator[None]:
        """Each period has agents of its own, so that the history can be checked for it alone."""
        records: list[Record] = []
        earlier_outages = len(self.outages)
        wires: list[Wire] = [HttpWire(self.fleet.port) for _ in range(6)]
        wires += [BridgeWire([self.fleet.binary, "connect"], self.fleet.env) for _ in range(2)]
        servers = [*CALM, *FAULTY, HELD]
        agents = [Agent(f"{name}-{n}", wire, n % 2 == 1, servers, records) for n, wire in enumerate(wires)]
        for agent in agents:
            agent.start()
        yield
        self.expect(all(agent.is_alive() for agent in agents), "an agent broke down")
        for agent in agents:
            agent.done.set()
        for agent in agents:
            agent.join()
        self.records += records
        self.periods.append(Period(name, records, self.outages[earlier_outages:]))

    def expect(self, holds: bool, problem: str) -> None:
        if not holds:
            self.problems.append(problem)

    def disturb_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.do(random.choice([self.hang, self.drop_link, self.evict, self.reload, self.bad_reload]))
            time.sleep(min(left, 0.5))

    def do(self, disturbance: Callable[[], None]) -> None:
        disturbance()
        self.done[disturbance.__name__] += 1

    def hang(self) -> None:
        """Hangs one server, and mends the rest."""
        hung = random.choice(FAULTY) if self.done["hang"] % 2 else None
        for name in FAULTY:
            self.fleet.replace(f"{name}.faults", json.dumps({"ignore": ["*"] if name == hung else []}))

    def drop_link(self) -> None:
        random.choice(list(self.fleet.taps.values())).cut()

    def evict(self) -> None:
        self.fleet.command("evict", random.choice(CALM))

    def reload(self) -> None:
        self.fleet.revisions[random.choice(CALM)] += 1
        self.fleet.write_config()
        self.fleet.command("reload")

    def bad_reload(self) -> None:
        """Breaks the settings of a server that serves, leaves it stale for a moment, and puts the file back."""
        name = self.fleet.broken = random.choice(list(BREAKABLE))
        self.fleet.command("probe", name)
        self.fleet.write_config()
        done = self.fleet.run("reload")
        self.expect(done.returncode == 1 and "rolled back" in done.stderr, f"a bad reload of {name} passed: {done}")
        time.sleep(0.3)
        self.fleet.broken = None
        self.fleet.write_config()
        self.fleet.command("reload")

    def upgrade(self) -> None:
        generation = self.fleet.status()["generation"]
        self.fleet.command("upgrade", "--wait", "30s")
        self.expect(self.fleet.status()["generation"] == generation + 1, "an upgrade left the generation as it was")

    def kill(self) -> None:
        reason = f"number {self.done['kill']}."
        self.fleet.command("trip", HELD, "--reason", reason)
        began = time.monotonic()
        self.fleet.supervisor.kill()
        self.fleet.supervisor.wait()
        self.fleet.start()
        self.outages.append((began, time.monotonic() + SECONDS_TO_NOTICE_A_KILL))
        self.expect(reason in json.dumps(self.fleet.status(HELD)), "a hold was lost")

    def footprint_at_rest(self) -> dict[str, int]:
        for name in [*CALM, *FAULTY, HELD]:
            self.fleet.command("evict", name)
        samples = []
        for _ in range(3):
            time.sleep(1)
            samples.append(self.fleet.footprint())
        return {measure: min(sample[measure] for sample in samples) for measure in samples[0]}

    def look_for_leaks(self, seconds: float) -> None:
        footprints = []
        for name, share in {"warm-up": WARM_UP_SHARE, "steady": 1 - WARM_UP_SHARE}.items():
            with self.traffic(name):
                self.disturb_for(seconds * share)
            footprints.append(self.footprint_at_rest())
        before, after = footprints
        print(f"at rest after warming up: {before}\nat rest at half time:     {after}", flush=True)
        heap_slack = HEAP_SLACK_KIB if seconds * WARM_UP_SHARE >= SECONDS_TO_WARM_UP else COLD_HEAP_SLACK_KIB
        for measure, slack in {"children": 0, "descriptors": 0, "heap KiB": heap_slack}.items():
            self.expect(after[measure] <= before[measure] + slack, f"{measure} leaked")

    def only_upgrade(self, seconds: float, rounds: int) -> None:
        with self.traffic("upgrades"):
            for _ in range(rounds):
                self.disturb_for(seconds / rounds / 2)
                self.do(self.upgrade)
                self.disturb_for(seconds / rounds / 2)

    def upgrade_and_kill(self, seconds: float, rounds: int) -> None:
        began = time.monotonic()
        with self.traffic("kills"):
            for turn in range(1, rounds + 1):
                self.do(self.upgrade)
                self.disturb_for(0.5)
                self.do(self.kill)
                # Past the outage, so that no failure in the next upgrade is put down to it.
                self.disturb_for(max(began + seconds * turn / rounds - time.monotonic(), SECONDS_TO_NOTICE_A_KILL))

    def audit(self) -> None:
        seen, faults = self.fleet.deliveries(), Counter[str]()
        for call in self.records:
            in_outage = any(call.began < end and call.ended > start for start, end in self.outages)
            faults["ran twice"] += seen[call.number] > 1
            faults["ran though called undelivered"] += seen[call.number] > 0 and not call.may_be_delivered
            faults["succeeded without running"] += call.outcome == "ok" and seen[call.number] == 0
            faults["got neither an answer nor a closed connection"] += call.outcome == "silence"
            faults["got a wrong answer"] += call.outcome == "wrong"
            faults["passed a hold"] += call.server == HELD and seen[call.number] > 0
            faults["failed with no fault to explain it"] += (
                call.server in CALM and call.outcome != "ok" and not in_outage
            )
        self.problems += [f"{count} calls {fault}" for fault, count in faults.items() if count]
        self.problems += differences(self.fleet, self.periods)
        self.expect(self.fleet.survivors() == 0, "servers outlived the supervisor")
        print(f"{len(self.records)} calls: {dict(Counter(call.outcome for call in self.records).most_common())}")
        print(f"disturbances: {dict(self.done)}")


def build(release: bool) -> Path:
    """Gives the folder of the binary."""
    root = Path(__file__).resolve().parents[2]
    subprocess.run(["cargo", "build", "--bins", "--examples", *["--release"] * release], cwd=root, check=True)
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=root)
    return Path(json.loads(metadata)["target_directory"], "release" if release else "debug")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--debug", action="store_true", help="use a debug build")
    parser.add_argument("--built", type=Path, help="a folder that holds mcpwarden and examples/mock-server")
    options = parser.parse_args()
    built, folder = (options.built or build(not options.debug)).resolve(), Path(tempfile.mkdtemp(prefix="soak"))
    soak = Soak(Fleet(built / "mcpwarden", built / "examples/mock-server", folder))
    try:
        soak.fleet.command("trip", HELD)
        soak.look_for_leaks(options.minutes * 30)
        soak.only_upgrade(options.minutes * 5, max(1, round(options.minutes)))
        soak.upgrade_and_kill(options.minutes * 25, max(1, round(options.minutes * UPGRADES_AND_KILLS_A_MINUTE)))
    finally:
        soak.fleet.close()
    soak.audit()
    if soak.problems:
        (folder / "calls.txt").write_text("\n".join(map(str, [*soak.outages, *soak.records])))
        sys.exit("\n".join([*soak.problems, f"its files are in {folder}"]))
    shutil.rmtree(folder)
    print("the soak passed")


if __name__ == "__main__":
    main()
