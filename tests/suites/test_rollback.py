"""A dependency breaks on a loopback index, and `rollback` has the real uvx and the real npx serve again."""

import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime

import pytest

from lab import PYTHON_BIN, Lab, Table, end, eventually
from package_index import Index

BRISK = {"restart": {"attempts": 1, "stable_after": "1s", "max_backoff": "1h"}}


@pytest.fixture
def index() -> Iterator[Index]:
    with Index() as index:
        yield index
        index.shutdown()


def entry(installer: str, index: Index) -> Table:
    if installer == "uvx":
        env = {"UV_DEFAULT_INDEX": f"{index.url}/simple", "UV_PYTHON": sys.executable, "UV_NO_CONFIG": "1"}
        return {"command": PYTHON_BIN / "uvx", "args": ["tiny-server"], "env": env, **BRISK}
    env = {"npm_config_registry": index.url, "npm_config_audit": "false", "npm_config_update_notifier": "false"}
    return {"command": "npx", "args": ["-y", "tiny-server"], "env": env, **BRISK}


def has_good_start(lab: Lab) -> bool:
    with closing(sqlite3.connect(f"file:{lab.state / 'history.db'}?mode=ro", uri=True)) as database:
        return bool(database.execute("SELECT count(*) FROM known_good").fetchone()[0])


@pytest.mark.parametrize("installer", ["uvx", "npx"])
def test_one_command_undoes_a_broken_release_and_its_pin_outlasts_the_supervisor(
    lab: Lab, index: Index, installer: str
) -> None:
    lab.serve({"tiny": entry(installer, index)})
    assert "1.0.0" in lab.command("call", "tiny", "version")
    eventually("its start is on record", lambda: has_good_start(lab))

    index.publish_sdk("2.0.0", datetime.now(UTC), works=False)
    lab.command("evict", "tiny")
    # npx resolves a dependency again only when it installs, as on a new host or in a new container.
    shutil.rmtree(lab.dir / ".npm", ignore_errors=True)
    assert lab.run("restart", "tiny").returncode == 1
    eventually("the cause is named", lambda: "tiny-sdk 1.0.0 -> 2.0.0" in lab.server("tiny")["why"], within=20)
    assert "mcpwarden rollback tiny" in lab.server("tiny")["why"]

    began = time.monotonic()
    lab.command("rollback", "tiny")
    assert "1.0.0" in lab.command("call", "tiny", "version")
    print(f"{installer} served again after {(took := time.monotonic() - began):.1f}s")
    assert took < 30
    pinned_to = lab.server("tiny")["pinned_to"]

    end(lab.supervisor)
    lab.start()
    assert "1.0.0" in lab.command("call", "tiny", "version")
    assert pinned_to and lab.server("tiny")["pinned_to"] == pinned_to

    lab.command("rollback", "tiny", "--end")
    assert lab.events(server="tiny", kind="pin_ended") and lab.server("tiny")["pinned_to"] is None
    assert lab.run("restart", "tiny").returncode == 1
    lab.command("rollback", "tiny")
    assert lab.server("tiny")["pinned_to"] == pinned_to, "a start under the pin moved the time"
