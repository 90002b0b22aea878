"""The official conformance suite's scenarios for an OAuth client, played against `login` and the supervisor."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab import NODE_BIN, PROGRAMS, SUITES, TIMEOUT

# All but the extensions: client credentials, DPoP and federated identity.
SCENARIOS = [
    *(f"metadata-{variant}" for variant in ["default", "var1", "var2", "var3", "issuer-mismatch"]),
    *(f"scope-{case}" for case in ["from-www-authenticate", "from-scopes-supported", "omitted-when-undefined"]),
    *(f"token-endpoint-auth-{method}" for method in ["basic", "post", "none"]),
    *(f"iss-{case}" for case in ["supported", "not-advertised", "supported-missing"]),
    *(f"iss-{case}" for case in ["wrong-issuer", "unexpected", "normalized"]),
    "scope-step-up",
    "scope-retry-limit",
    "basic-cimd",
    "pre-registration",
    "resource-mismatch",
    "offline-access-scope",
    "offline-access-not-supported",
    "authorization-server-migration",
    "2025-03-26-oauth-metadata-backcompat",
    "2025-03-26-oauth-endpoint-fallback",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_login_conforms(node: Path, scenario: str, tmp_path: Path) -> None:
    suite = [str(node), "--require", str(PROGRAMS / "loopback.cjs"), str(NODE_BIN / "conformance"), "client"]
    user = ["--command", f"{sys.executable} {PROGRAMS / 'oauth_user.py'}", "--timeout", str(int(TIMEOUT * 1000))]
    argv = [*suite, *user, "--scenario", f"auth/{scenario}", "--output-dir", str(tmp_path)]
    done = subprocess.run(argv, env=os.environ | {"PYTHONPATH": str(SUITES)}, capture_output=True, text=True)
    checks = [check for file in tmp_path.rglob("checks.json") for check in json.loads(file.read_text())]
    faults = [f"{check['id']}: {check['description']}" for check in checks if check["status"] in ("FAILURE", "WARNING")]
    assert not faults and any(check["status"] == "SUCCESS" for check in checks), (faults, done.stderr)
    assert done.returncode == 0, done.stderr
