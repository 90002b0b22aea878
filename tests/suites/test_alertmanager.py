"""Alerts fire and resolve in a real Alertmanager."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from mcp import Client

from lab import BINARY, TIMEOUT, Json, eventually, free_port, listening
from mock_lab import MockLab

pytestmark = pytest.mark.anyio


@pytest.fixture
def lab(tmp_path: Path) -> Iterator[MockLab]:
    with closing(MockLab(tmp_path, BINARY)) as lab:
        yield lab


def start_alertmanager(lab: MockLab) -> str:
    """Gives the URL of its alerts. It joins no cluster, and its one receiver notifies nobody."""
    port = free_port()
    (lab.dir / "alertmanager.yml").write_text(json.dumps({"route": {"receiver": "x"}, "receivers": [{"name": "x"}]}))
    flags = ["--config.file=alertmanager.yml", "--storage.path=alertmanager", "--cluster.listen-address="]
    lab.spawn("alertmanager", ["prometheus-alertmanager", *flags, f"--web.listen-address=127.0.0.1:{port}"])
    eventually("Alertmanager listens", lambda: listening(port))
    return f"http://127.0.0.1:{port}/api/v2/alerts"


def firing(url: str) -> dict[tuple[str | None, str], Json]:
    with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT) as response:
        return {(alert["labels"].get("server"), alert["labels"]["kind"]): alert for alert in json.load(response)}


async def test_troubles_fire_apart_are_repeated_after_an_upgrade_and_resolve_one_by_one(lab: MockLab) -> None:
    url = start_alertmanager(lab)
    db = lab.mock("db") | {"error_text": "kept", "call_timeout": "300ms", "breaker": {"failures": 1, "per": "tool"}}
    lab.serve({"db": db}, alerts={"webhook": url, "format": "alertmanager"})
    assert "200 OK" in lab.command("alerts", "test")
    test, errors, breaker = (None, "alert_test"), ("db", "errors"), ("db", "breaker_opened")

    async with Client(lab.url("db")) as client:
        for tool in ["fail"] * 5 + ["hang"]:
            assert (await client.call_tool(tool, {})).is_error
    eventually("both fire", lambda: firing(url).keys() == {test, errors, breaker})
    alerts = firing(url)
    assert alerts[errors]["labels"]["tool"] == "fail" and alerts[errors]["annotations"]["error"] == "it failed"
    assert alerts[breaker]["labels"]["tool"] == "hang" and alerts[breaker]["annotations"]["diagnosis"]

    lab.command("upgrade")
    eventually("its expiry is put off", lambda: firing(url)[errors]["endsAt"] > alerts[errors]["endsAt"])
    lab.command("reset", "db", "--tool", "hang")
    eventually("one is resolved", lambda: firing(url).keys() == {test, errors})
    lab.command("reset", "db")
    eventually("both are resolved", lambda: firing(url).keys() == {test})


def test_a_url_without_the_apis_path_fails_the_test(lab: MockLab) -> None:
    url = start_alertmanager(lab).removesuffix("api/v2/alerts") + "alerts"
    lab.serve({}, alerts={"webhook": url, "format": "alertmanager"})
    done = lab.run("alerts", "test")
    assert done.returncode == 1 and "it answered 404" in done.stderr, done
