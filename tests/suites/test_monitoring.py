"""What `deploy/` ships, before a real Prometheus that scrapes a faulty fleet, and before systemd's own checker."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from lab import BINARY, SUITES, TIMEOUT, Json, Lab, eventually, free_port, listening

DEPLOY = SUITES / "../../deploy"
RULES = DEPLOY / "prometheus/rules.yml"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
MOCK = BINARY.parent / "examples/mock-server"
# What Grafana would put in their place, with every host and server chosen.
VARIABLES = {"$instance": ".+", "$server": ".+", "$__rate_interval": "5m"}


def fetch(request: str | Request) -> bytes:
    with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT) as response:
        return bytes(response.read())


class Prometheus:
    """Scrapes a lab's supervisor, and a second host that is down. It has the shipped rules, without their waits."""

    def __init__(self, lab: Lab) -> None:
        self.port, self.up = free_port(), f"127.0.0.1:{lab.port}"
        (lab.dir / "rules.yml").write_text(re.sub(r"(?m)^( +for:) .*", r"\1 0s", RULES.read_text()))
        # Bound and not listening, so that it refuses connections and stays ours.
        dead = lab.cleanup.enter_context(socket.socket())
        dead.bind(("127.0.0.1", 0))
        self.down = f"127.0.0.1:{dead.getsockname()[1]}"
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "mcpwarden", "static_configs": [{"targets": [self.up, self.down]}]}],
        }
        (lab.dir / "prometheus.yml").write_text(json.dumps(config))
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]
        lab.spawn("prometheus", ["prometheus", *flags])
        eventually("Prometheus listens", lambda: listening(self.port))

    def ask(self, path: str, **parameters: str) -> Any:
        return json.loads(fetch(f"http://127.0.0.1:{self.port}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def query(self, expression: str) -> list[Json]:
        for variable, value in VARIABLES.items():
            expression = expression.replace(variable, value)
        return [series for series in self.ask("query", query=expression)["result"] if series["value"][1] != "NaN"]

    def is_scraping(self) -> bool:
        try:
            return bool(self.query("mcpwarden_calls_total"))
        except OSError:
            return False

    def firing(self) -> set[tuple[str, str]]:
        labels = [alert["labels"] for alert in self.ask("alerts")["alerts"] if alert["state"] == "firing"]
        return {(label["alertname"], label.get("server", label["instance"])) for label in labels}


def call(lab: Lab, server: str, tool: str, **arguments: object) -> Json:
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call",
        "Mcp-Name": tool,
    }
    return dict(json.loads(fetch(Request(lab.url(server), body, headers)))["result"])


def serve_fleet(lab: Lab) -> None:
    def mock(name: str, **settings: object) -> Json:
        return {"command": MOCK, "args": [f"--dir={lab.dir}", f"--name={name}"], "start": "lazy", **settings}

    hosted = free_port()
    (lab.dir / "hosted.faults").write_text(json.dumps({"http_status": 401}))
    (lab.dir / "broken.faults").write_text(json.dumps({"exit_at_start": 1}))
    lab.spawn("hosted", [MOCK, f"--dir={lab.dir}", "--name=hosted", f"--port={hosted}"])
    eventually("the hosted server listens", lambda: listening(hosted))
    breaker = {"failures": 1, "cooldown": "10m"}
    servers = {
        "healthy": mock("healthy", pinned=True),
        "keyless": mock("keyless", pinned=True),
        "hung": mock("hung", call_timeout="200ms", breaker=breaker),
        "partly": mock(
            "partly", tools={"hang": {"call_timeout": "200ms"}}, breaker={**breaker, "per": "tool"}, pinned=True
        ),
        "broken": mock("broken", restart={"attempts": 5, "backoff": "10ms"}, breaker={"cooldown": "10m"}),
        "latecomer": mock("latecomer"),
        "held": mock("held"),
        "hosted": {"url": f"http://127.0.0.1:{hosted}/mcp"},
    }
    lab.serve(servers, fleet={"max_memory": "100MiB", "server_memory": "1MiB", "queue_timeout": "1s"})


def cause_faults(lab: Lab) -> None:
    lab.command("trip", "held")
    call(lab, "broken", "echo")
    eventually("it has failed", lambda: lab.server("broken")["state"] == "failed")
    for _ in range(20):
        call(lab, "keyless", "fail")
    call(lab, "hung", "hang")
    call(lab, "partly", "hang")
    call(lab, "hosted", "echo")
    assert not call(lab, "healthy", "grow", bytes=120 << 20).get("isError")
    lab.command("probe", "healthy")
    # A measurement taken while it grew could cause an eviction and still leave room.
    eventually("all of it is measured", lambda: (lab.server("healthy")["memory_bytes"] or 0) > 120 << 20)
    eventually("the fleet sheds what it can", lambda: lab.events(kind="evicted"))
    assert call(lab, "latecomer", "echo")["_meta"]["mcpwarden/error"]["reason"] == "fleet_full"


@pytest.fixture(scope="module")
def prometheus(module_lab: Lab) -> Prometheus:
    serve_fleet(module_lab)
    prometheus = Prometheus(module_lab)
    eventually("Prometheus has scraped the fleet", prometheus.is_scraping)
    assert {name for name, _ in prometheus.firing()} <= {"McpwardenDown", "McpwardenNeedsAuth"}
    cause_faults(module_lab)
    return prometheus


def test_each_rule_fires_for_its_fault_and_for_nothing_else(prometheus: Prometheus) -> None:
    expected = {
        ("McpwardenDown", prometheus.down),
        ("McpwardenBreakerOpen", "hung"),
        ("McpwardenBreakerOpen", "broken"),
        ("McpwardenToolBreakerOpen", "partly"),
        ("McpwardenServerFailed", "broken"),
        ("McpwardenNeedsAuth", "hosted"),
        ("McpwardenHighErrorRate", "keyless"),
        ("McpwardenSymptom", "keyless"),
        ("McpwardenCrashLoop", "broken"),
        ("McpwardenFleetFull", prometheus.up),
        ("McpwardenOverMemory", prometheus.up),
    }
    assert {name for name, _ in expected} == set(re.findall(r"- alert: (\w+)", RULES.read_text()))
    # The look that ends the wait is the one judged, since one slow scrape silences most rules for a moment.
    firing: set[tuple[str, str]] = set()

    def all_fire() -> bool:
        nonlocal firing
        # The call that gets no room is a symptom too, but only for half a minute.
        firing = prometheus.firing() - {("McpwardenSymptom", "latecomer")}
        return firing >= expected

    with suppress(AssertionError):
        eventually("all of them fire", all_fire)
    assert firing == expected


def test_every_query_of_the_dashboard_returns_data(prometheus: Prometheus) -> None:
    def expect_data(expression: str, label: str | None = None) -> None:
        series = eventually(f"{expression} has data", lambda: prometheus.query(expression))
        assert label is None or label in series[0]["metric"], expression

    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            for label in re.findall(r"{{(\w+)}}", target["legendFormat"]) or [None]:
                expect_data(target["expr"], label)
    for variable in DASHBOARD["templating"]["list"][1:]:
        expect_data(*variable["query"].removeprefix("label_values(").removesuffix(")").rsplit(", ", 1))


def test_promtool_passes_the_metrics_and_the_rules(prometheus: Prometheus) -> None:
    subprocess.run(["promtool", "check", "metrics"], input=fetch(f"http://{prometheus.up}/metrics"), check=True)
    subprocess.run(["promtool", "check", "rules", RULES], check=True)


def test_the_manual_lists_every_metric_and_rule(prometheus: Prometheus) -> None:
    metrics = re.findall(r"# TYPE (\w+)", fetch(f"http://{prometheus.up}/metrics").decode())
    rules = re.findall(r"- alert: (\w+)", RULES.read_text())
    manual = (DEPLOY / "../docs/monitoring.md").read_text()
    assert metrics and [name for name in metrics + rules if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("kind", ["system", "user"])
def test_systemd_accepts_the_unit(kind: str, tmp_path: Path) -> None:
    unit = (DEPLOY / f"systemd/{kind}/mcpwarden.service").read_text()
    (tmp_path / "mcpwarden.service").write_text(re.sub(r"[\w/%.]+/bin/mcpwarden", str(BINARY), unit))
    done = subprocess.run(
        ["systemd-analyze", f"--{kind}", "verify", tmp_path / "mcpwarden.service"],
        env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "mcpwarden" not in done.stderr, done


def test_it_tells_systemd_that_it_is_ready_alive_and_reloading(lab: Lab) -> None:
    manager = lab.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(lab.dir / "notify"))
    manager.settimeout(TIMEOUT)

    def hear(state: str) -> None:
        eventually(f"it says {state}", lambda: state in manager.recv(4096).decode().splitlines())

    lab.configure({})
    as_systemd_does = ["sh", "-c", 'WATCHDOG_PID=$$ exec "$0" serve', str(BINARY)]
    lab.spawn("serve", as_systemd_does, NOTIFY_SOCKET=str(lab.dir / "notify"), WATCHDOG_USEC="4000000")
    # With the socket closed first, the supervisor's last words cannot wait for a reader.
    lab.cleanup.callback(manager.close)
    hear("READY=1")
    hear("WATCHDOG=1")
    lab.command("reload")
    hear("RELOADING=1")
    hear("READY=1")
    lab.command("upgrade")
    hear("READY=1")
    hear("WATCHDOG=1")
