"""Spans, as OpenTelemetry's own Python package decodes them."""

import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from lab import PYTHON_BIN, Lab, eventually

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


class Collector(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Receiver)
        self.spans: list[Span] = []
        self.heads: set[tuple[str, str, str]] = set()
        self.status = 200


class Receiver(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heads.add((self.path, self.headers["Content-Type"], self.headers["X-Team"]))
        scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
        self.server.spans += [span for scope in scopes for span in scope.spans]
        self.send_response(self.server.status)
        self.end_headers()


@pytest.fixture
def collector(lab: Lab) -> Iterator[Collector]:
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        lab.env["TEAM"] = "platform"
        telemetry = {"otlp": f"http://127.0.0.1:{collector.server_port}", "headers": {"X-Team": "${TEAM}"}}
        lab.serve({"time": {"command": PYTHON_BIN / "mcp-server-time"}}, telemetry=telemetry)
        yield collector
        collector.shutdown()


def call(lab: Lab, zone: str, meta: dict[str, str] | None = None, **headers: str) -> None:
    client: dict[str, Any] = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "get_current_time", "arguments": {"timezone": zone}, "_meta": client | (meta or {})}
    headers |= {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "get_current_time"}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    httpx2.post(lab.url("time") + "?agent=nightly", json=request, headers=headers, timeout=60, trust_env=False)


def attributes(span: Span) -> dict[str, str]:
    return {pair.key: pair.value.string_value for pair in span.attributes}


def test_each_call_is_a_span_under_its_parent_and_a_stop_sends_the_last(lab: Lab, collector: Collector) -> None:
    began = time.time_ns()
    call(lab, "Asia/Tokyo", meta={"traceparent": TRACEPARENT})
    call(lab, "Asia/Tokyo", traceparent=TRACEPARENT)
    eventually("two spans arrive", lambda: len(collector.spans) == 2)
    lab.command("trip", "time")
    call(lab, "Asia/Tokyo")
    lab.command("stop")

    from_meta, from_header, refused = collector.spans
    assert collector.heads == {("/v1/traces", "application/x-protobuf", "platform")}
    for span in from_meta, from_header:
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert (span.name, span.kind) == ("tools/call get_current_time", Span.SPAN_KIND_SERVER)
        assert began < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns()
        assert attributes(span).items() >= {"mcpwarden.agent": "nightly", "mcpwarden.server": "time"}.items()
        assert b"Tokyo" not in span.SerializeToString()
    assert (refused.status.code, attributes(refused)["error.type"]) == (Status.STATUS_CODE_ERROR, "held")
    assert len(refused.trace_id) == 16 and refused.trace_id.hex() != TRACE and not refused.parent_span_id


def test_a_collector_that_refuses_spans_leaves_a_warning(lab: Lab, collector: Collector) -> None:
    collector.status = 401
    call(lab, "Asia/Tokyo")
    told = eventually("a warning", lambda: [one for one in lab.events(kind="warning") if "OTLP" in one["message"]])
    assert "1 span did not reach the OTLP collector: it answered 401" in told[0]["message"]
