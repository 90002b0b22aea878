"""Compares each agent's own count of its calls and failures with the history's."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from soak_fleet import Fleet
from soak_traffic import Record

SECONDS_A_KILL_MAY_LOSE = 2


@dataclass
class Period:
    """Agents with names of their own made these calls, and the supervisor was down for these spans."""

    name: str
    records: list[Record]
    outages: list[tuple[float, float]]

    def is_in_doubt(self, call: Record) -> bool:
        """A kill may lose a recent record. In an outage, a call may be answered by `connect`, or by nobody."""
        return any(call.ended > start - SECONDS_A_KILL_MAY_LOSE and call.began < end for start, end in self.outages)


def stored_totals(fleet: Fleet) -> dict[str, Counter[str]]:
    lines = map(json.loads, fleet.command("calls", "--finished", "--totals", "--json").splitlines())
    return {line["agent"]: Counter(calls=line["calls"], failed=line["failed"]) for line in lines}


def count(records: list[Record]) -> Counter[str]:
    return Counter(calls=len(records), failed=sum(call.outcome != "ok" for call in records))


def differences(fleet: Fleet, periods: list[Period]) -> Iterator[str]:
    """With no outage, the counts must be equal. Otherwise only the calls that are in doubt may be missing."""
    stored = stored_totals(fleet)
    for period in periods:
        missing = 0
        for agent in sorted({call.agent for call in period.records}):
            own = [call for call in period.records if call.agent == agent]
            at_most, at_least = count(own), count([call for call in own if not period.is_in_doubt(call)])
            found = stored.get(agent, Counter())
            missing += at_most["calls"] - found["calls"]
            for measure in ["calls", "failed"]:
                if not at_least[measure] <= found[measure] <= at_most[measure]:
                    expected = f"{at_least[measure]} to {at_most[measure]}"
                    yield f"the history has {measure} = {found[measure]} for {agent}, which counted {expected}"
        print(f"{period.name}: the history lacks {missing} of {len(period.records)} calls")
