"""Real clients use their servers directly and after `import --apply`, and nothing differs but the recovery.

Claude Code and Codex are run unless REAL_CLIENTS names others, as in `REAL_CLIENTS=gemini,opencode`.
"""

import filecmp
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab import CACHE, SUITES, Json

CHOSEN = os.environ.get("REAL_CLIENTS", "claude-code,codex").split(",")
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
# The supervisor finds a server's processes by this variable.
TREE_MARK = "MCPWARDEN_TREE"
# Gemini CLI withholds these from a server, so the entry must name them for the arguments to have them.
ADDED_VARIABLES = {"gemini": {"NOTES_TOKEN", "NOT_SET", "FILED_SECRET"}}
# Codex declares these only over stdio, which is how it reaches a hosted server after `--apply`.
STDIO_CAPABILITIES = {"codex": ["experimental", "extensions"]}


def install(client: str) -> None:
    pins, folder = SUITES / "real_clients/pins" / client, CACHE / "clients" / client
    installed = folder / "installed.json"
    if installed.exists() and filecmp.cmp(pins / "package-lock.json", installed, shallow=False):
        return
    shutil.copytree(pins, folder, dirs_exist_ok=True)
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel", "error"]
    subprocess.run(["npm", "ci", "--prefix", folder, *options], check=True)
    shutil.copy(pins / "package-lock.json", installed)


def run_sessions(client: str, home: Path) -> Json:
    install(client)
    command = [*NAMESPACES, sys.executable, "-m", "real_clients.sessions", client, str(home)]
    seen = subprocess.run(command, cwd=SUITES, stdout=subprocess.PIPE, text=True, check=True).stdout
    (home / "seen.json").write_text(seen)
    return dict(json.loads(seen))


def without(table: Json, *keys: str) -> Json:
    return {key: value for key, value in table.items() if key not in keys}


@pytest.mark.parametrize("client", CHOSEN)
def test_only_the_recovery_differs(client: str, tmp_path: Path) -> None:
    seen = run_sessions(client, tmp_path)
    added = ADDED_VARIABLES.get(client, set())
    assert all(f"{name} is in its environment too" in seen["import"] for name in added), seen["import"]
    assert {"folders", "hosted", "journal"} <= set(seen["servers"])
    assert not seen["paused_was_run"]

    for direct, applied in zip(seen["direct"], seen["applied"], strict=True):
        assert applied["tools"] == direct["tools"]
        assert applied["reads"] == direct["reads"]
        stdio_only = STDIO_CAPABILITIES.get(client, [])
        assert applied["hosted"][0]["headers"] == direct["hosted"][0]["headers"]
        assert without(applied["hosted"][0]["capabilities"], *stdio_only) == direct["hosted"][0]["capabilities"]

        # The first call shows the capabilities, roots, arguments, folder and variables that the server had by then.
        first, after_kill = applied["journal"]
        expected = direct["journal"][0]
        assert without(first, "pid", "variables", "args") == without(expected, "pid", "variables", "args")
        assert without(first["variables"], TREE_MARK, *added) == expected["variables"]
        # Claude Code gives CLAUDE_PROJECT_DIR only to its servers, so it reads `${CLAUDE_PROJECT_DIR:-.}` as a dot.
        assert first["args"] == [expected["folder"] if word == "." else word for word in expected["args"]]

        assert applied["answered"] == [True, True, True], applied["results"]
        assert after_kill["pid"] != first["pid"]
        assert without(after_kill, "pid", "variables") == without(first, "pid", "variables")
        assert without(after_kill["variables"], TREE_MARK) == without(first["variables"], TREE_MARK)

    first_session, later_session = (session["hosted"][0] for session in seen["applied"])
    assert first_session["session"] != later_session["session"]
    assert later_session["headers"]["Authorization"] == "Bearer token-of-blue"
