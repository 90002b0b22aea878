"""The official conformance suite: every check that passes against a server directly passes through mcpwarden."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tarfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from lab import CACHE, NODE_BIN, Lab, eventually, free_port, listening

LEGACY, MODERN = "2025-11-25", "2026-07-28"
# The SDK's fixture server is only in its source archive.
SDK_VERSION, SDK_SHA256 = "2.4.1", "9617ceb4193b1f6600c38749a71a5ec707fbc1201f8ae5bff2d951252eb5030d"
FIXTURE = f"mcp-{SDK_VERSION}/examples/servers/everything-server/mcp_everything_server/server.py"

# By the agent's revision, "scenario/check" patterns that a server of the other era cannot pass.
# docs/testing.md gives the reason for each.
UNTRANSLATABLE: dict[str, list[str]] = {
    LEGACY: ["tools-call-elicitation/*", "tools-call-sampling/*", "elicitation-sep1034-*", "elicitation-sep1330-*"],
    MODERN: [
        "input-required-result-*",
        "server-stateless/*-server-rejects-undeclared-capability",
        "server-stateless/*-missing-capability-http-400",
        "server-stateless/*-list-changed-on-subscription",
        # Only with the Rust SDK's fixture.
        "server-stateless/*-no-independent-requests-on-stream",
        "tasks-*",
    ],
}

# Passes and failures, by "scenario/check". A check can run several times in one scenario.
Tally = tuple[Counter[str], dict[str, str]]


def sdk_fixture() -> Path:
    if not (CACHE / FIXTURE).exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "mcp", "--dest", str(CACHE)]
        subprocess.run([sys.executable, "-m", "pip", *download, f"mcp=={SDK_VERSION}"], check=True)
        archive = CACHE / f"mcp-{SDK_VERSION}.tar.gz"
        assert hashlib.sha256(archive.read_bytes()).hexdigest() == SDK_SHA256
        with tarfile.open(archive) as source:
            source.extract(FIXTURE, CACHE)
    return CACHE / FIXTURE


@pytest.fixture(scope="module")
def fixture_url(module_lab: Lab) -> str:
    """CONFORMANCE_SERVER names another fixture: a program that serves /mcp on $PORT."""
    port = free_port()
    other = os.environ.get("CONFORMANCE_SERVER")
    argv: list[str | Path] = [other] if other else [sys.executable, sdk_fixture(), "--port", str(port)]
    module_lab.spawn("fixture", argv, PORT=str(port))
    eventually("the fixture listens", lambda: listening(port))
    return f"http://127.0.0.1:{port}/mcp"


def run_suite(node: Path, url: str, revision: str, folder: Path) -> Tally:
    """Its exit status ignores the unscored scenarios, so this reads what it wrote."""
    arguments = ["server", "--url", url, "--requirements", revision, "-o", str(folder)]
    done = subprocess.run([node, NODE_BIN / "conformance", *arguments], capture_output=True, text=True)
    passed: Counter[str] = Counter()
    failed = {}
    for report in folder.glob("*/checks.json"):
        scenario = re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*$", "", report.parent.name)
        for check in json.loads(report.read_text()):
            name = f"{scenario}/{check['id']}"
            if check["status"] == "SUCCESS":
                passed[name] += 1
            elif check["status"] != "INFO":
                failed[name] = f"{check['status']}: {check.get('errorMessage')}"
    assert passed, done
    return passed, failed


@pytest.fixture(scope="module", params=[LEGACY, MODERN])
def revision(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="module")
def direct(node: Path, fixture_url: str, revision: str, module_lab: Lab) -> Counter[str]:
    passed, _ = run_suite(node, fixture_url, revision, module_lab.dir / revision)
    assert passed.total() >= {LEGACY: 80, MODERN: 160}[revision], "the fixture itself is broken"
    return passed


@pytest.mark.parametrize("server_era", ["legacy", "modern"])
def test_what_passes_directly_passes_through_us(
    lab: Lab, node: Path, fixture_url: str, revision: str, direct: Counter[str], server_era: str
) -> None:
    lab.serve({"fixture": {"url": fixture_url, "protocol": server_era}})
    eventually("the fixture is ready", lambda: lab.server("fixture")["state"] == "ready")
    passed, failed = run_suite(node, lab.url("fixture"), revision, lab.dir / "through")

    # In these scenarios a check that neither passes nor fails saw a permitted choice, such as JSON for a stream.
    lost = {name for name in direct - passed if name in failed or not name.startswith("server-sse-")}
    print(f"{revision} agent, {server_era} server: {direct.total()} pass directly, {passed.total()} through us")
    print(f"{sum((direct - passed)[name] for name in lost)} are lost")
    excused = [] if (revision == MODERN) == (server_era == "modern") else UNTRANSLATABLE[revision]
    unexcused = {name for name in lost if not any(fnmatchcase(name, pattern) for pattern in excused)}
    assert not unexcused, "\n".join(f"{name}: {failed.get(name, 'not run')}" for name in sorted(unexcused))
