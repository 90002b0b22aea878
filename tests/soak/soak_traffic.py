"""Agents of both eras, over HTTP and through `connect`, that number every call and note what became of it."""

import http.client
import itertools
import json
import random
import select
import subprocess
import threading
import time
from dataclasses import dataclass
from typing import Any, Protocol

Json = dict[str, Any]

LEGACY, MODERN = "2025-11-25", "2026-07-28"
PATIENCE = 60
NUMBERS = itertools.count(1)


class ClosedError(Exception):
    """The connection ended with no answer."""


@dataclass
class Record:
    number: int
    agent: str
    server: str
    began: float
    ended: float
    # "ok", "closed", "silence", "wrong", or the reason of a refusal.
    outcome: str
    may_be_delivered: bool


class Wire(Protocol):
    def exchange(self, message: Json, headers: dict[str, str]) -> Json: ...

    def close(self) -> None: ...


class HttpWire:
    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        self.session: dict[str, str] = {}

    def exchange(self, message: Json, headers: dict[str, str]) -> Json:
        accept = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        try:
            self.connection.request("POST", "/mcp", json.dumps(message), accept | headers | self.session)
            response = self.connection.getresponse()
            body = response.read().decode()
        except (ConnectionError, http.client.HTTPException) as error:
            raise ClosedError from error
        if response.status == 404 and self.session:
            raise ClosedError
        if session := response.getheader("Mcp-Session-Id"):
            self.session = {"Mcp-Session-Id": session}
        last_line = body.strip().rpartition("\n")[2].removeprefix("data:")
        return dict(json.loads(last_line or "{}"))

    def close(self) -> None:
        try:
            if self.session:
                self.connection.request("DELETE", "/mcp", headers=self.session)
                self.connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            pass
        self.session = {}
        self.connection.close()


class BridgeWire:
    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0)
        self.unread = b""

    def exchange(self, message: Json, headers: dict[str, str]) -> Json:
        assert self.process.stdin
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        while "id" in message:
            if (reply := dict(json.loads(self.read_line()))).get("id") == message["id"]:
                return reply
        return {}

    def read_line(self) -> bytes:
        assert self.process.stdout
        while b"\n" not in self.unread:
            if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
                raise TimeoutError
            if not (data := self.process.stdout.read(1 << 16)):
                raise ClosedError
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        return line

    def close(self) -> None:
        self.process.communicate(timeout=PATIENCE)


class Agent(threading.Thread):
    def __init__(self, name: str, wire: Wire, modern: bool, servers: list[str], records: list[Record]) -> None:
        super().__init__(name=name, daemon=True)
        self.identity = {"name": name, "version": "1"}
        self.wire, self.modern, self.servers, self.records = wire, modern, servers, records
        self.done = threading.Event()
        self.greeted = modern

    def run(self) -> None:
        while not self.done.wait(random.uniform(0.01, 0.1)):
            self.call(random.choice(self.servers))
        self.wire.close()

    def greet(self) -> None:
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": self.identity}
        reply = self.wire.exchange({"jsonrpc": "2.0", "id": "hello", "method": "initialize", "params": hello}, {})
        self.wire.exchange({"jsonrpc": "2.0", "method": "notifications/initialized"}, {})
        self.greeted = "result" in reply

    def call(self, server: str) -> None:
        number, began = next(NUMBERS), time.monotonic()
        tools = ["echo"] * 60 + ["sleep"] * 10 + ["big"] * 2 + (["hang", "crash"] if "faulty" in server else [])
        tool = random.choice(tools)
        try:
            if not self.greeted:
                self.greet()
            outcome, delivered = judge(self.send(number, f"{server}__{tool}"), number, tool)
        except TimeoutError:
            outcome, delivered = "silence", True
        except ClosedError:
            outcome, delivered = "closed", True
            self.wire.close()
            self.greeted = self.modern
        self.records.append(Record(number, self.name, server, began, time.monotonic(), outcome, delivered))

    def send(self, number: int, name: str) -> Json:
        meta: Json = {"progressToken": number} if number % 5 == 0 else {}
        headers = {"MCP-Protocol-Version": LEGACY}
        if self.modern:
            given = {"protocolVersion": MODERN, "clientInfo": self.identity, "clientCapabilities": {}}
            meta |= {f"io.modelcontextprotocol/{key}": value for key, value in given.items()}
            headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": name}
        params = {"name": name, "arguments": {"text": str(number), "ms": 150, "bytes": 300_000}, "_meta": meta}
        return self.wire.exchange({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}, headers)


def judge(reply: Json, number: int, tool: str) -> tuple[str, bool]:
    result = reply.get("result", {})
    if refusal := result.get("_meta", {}).get("mcpwarden/error"):
        return refusal["reason"], refusal["delivered"]
    text = result.get("content", [{}])[0].get("text")
    return ("ok" if text == ("x" * 300_000 if tool == "big" else str(number)) else "wrong"), True
