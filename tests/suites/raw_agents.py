"""Agents that never retry or reconnect, so that whatever an upgrade loses shows."""

import json
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from http.client import HTTPResponse
from pathlib import Path

from lab import TIMEOUT, Json, Lab, end

LEGACY = "2025-11-25"
MODERN = "2026-07-28"
IDENTITY = {"name": "test-agent", "version": "1"}
CAPABILITIES: Json = {"elicitation": {}, "roots": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}


def text_in(reply: Json) -> str:
    """The text of a call that must have succeeded."""
    assert "result" in reply and not reply["result"].get("isError"), reply
    return str(reply["result"]["content"][0]["text"])


def refusal_in(reply: Json) -> str:
    """The reason for which the gateway did not complete a call."""
    return str(reply["result"]["_meta"]["mcpwarden/error"]["reason"])


class Agent(ABC):
    def __init__(self, version: str, stream: socket.socket) -> None:
        self.version = version
        self.stream = stream
        self.last_id = 0
        # The notifications and questions that came while it waited for replies.
        self.heard: list[Json] = []
        stream.settimeout(TIMEOUT)

    @abstractmethod
    def encode(self, message: Json) -> bytes:
        """The bytes that carry a message."""

    @abstractmethod
    def receive(self) -> Json:
        """The next message of any kind."""

    def tell(self, message: Json) -> None:
        """Sends a notification or an answer."""
        self.stream.sendall(self.encode({"jsonrpc": "2.0", **message}))

    def shake_hands(self) -> None:
        if self.version == LEGACY:
            reply = self.request("initialize", protocolVersion=LEGACY, capabilities=CAPABILITIES, clientInfo=IDENTITY)
            assert "result" in reply, reply
            self.tell({"method": "notifications/initialized"})

    def compose(self, method: str, **params: object) -> bytes:
        """The bytes of its next request."""
        if self.version == MODERN:
            meta = {"protocolVersion": MODERN, "clientInfo": IDENTITY, "clientCapabilities": CAPABILITIES}
            params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
        self.last_id += 1
        return self.encode({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params})

    def begin(self, method: str, **params: object) -> None:
        self.stream.sendall(self.compose(method, **params))

    def finish(self) -> Json:
        """Waits for the next reply."""
        while "method" in (message := self.receive()):
            self.heard.append(message)
        return message

    def request(self, method: str, **params: object) -> Json:
        self.begin(method, **params)
        reply = self.finish()
        assert reply["id"] == self.last_id, reply
        return reply

    def call(self, tool: str, **arguments: object) -> Json:
        return self.request("tools/call", name=tool, arguments=arguments)

    def echo(self, text: str) -> str:
        return text_in(self.call("echo", text=text))

    def hear(self, method: str) -> Json:
        """Waits for a notification or a question, unless one has already come."""
        while not (found := [message for message in self.heard if message.get("method") == method]):
            self.heard.append(self.receive())
        self.heard.remove(found[0])
        return found[0]


class LineAgent(Agent):
    """An agent that sends and receives a message a line."""

    def __init__(self, lab: Lab, version: str, stream: socket.socket) -> None:
        super().__init__(version, lab.cleanup.enter_context(stream))
        self.lines = lab.cleanup.enter_context(stream.makefile("rb"))

    def encode(self, message: Json) -> bytes:
        return json.dumps(message).encode() + b"\n"

    def receive(self) -> Json:
        return dict(json.loads(self.lines.readline()))


class ConnectAgent(LineAgent):
    """An agent behind a `connect` process."""

    def __init__(
        self, lab: Lab, version: str, *arguments: str, binary: Path | None = None, cwd: Path | None = None
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [str(binary or lab.binary), "connect", *arguments]
            descriptor = theirs.fileno()
            self.process = subprocess.Popen(argv, env=lab.env, cwd=cwd or lab.dir, stdin=descriptor, stdout=descriptor)
        lab.cleanup.callback(end, self.process)
        super().__init__(lab, version, ours)
        self.shake_hands()


class SocketAgent(LineAgent):
    """An agent on the socket that `connect` uses, for states that a real `connect` passes through too quickly."""

    def __init__(self, lab: Lab, path: Path) -> None:
        super().__init__(lab, LEGACY, socket.socket(socket.AF_UNIX))
        self.stream.connect(str(path))

    def greet(self, server: str) -> "SocketAgent":
        self.stream.sendall(self.encode({"mcpwarden": 1, "server": server}))
        assert "refused" not in self.receive()
        self.shake_hands()
        return self


class HttpAgent(Agent):
    """An agent over Streamable HTTP, on one connection."""

    def __init__(self, lab: Lab, version: str, target: str, session: str | None = None) -> None:
        super().__init__(version, lab.cleanup.enter_context(socket.create_connection(("127.0.0.1", lab.port))))
        self.lab = lab
        self.target = target
        self.session = session
        self.last_event_id = ""
        self.messages: Iterator[Json] = iter([])
        if not session:
            self.shake_hands()

    def head(self, verb: str, headers: Json) -> bytes:
        headers = {"Host": "localhost", "Accept": "application/json, text/event-stream", **headers}
        if self.session:
            headers["Mcp-Session-Id"] = self.session
        lines = [f"{verb} {self.target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        return "\r\n".join(lines).encode()

    def encode(self, message: Json) -> bytes:
        body = json.dumps(message).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        if self.version == MODERN:
            headers |= {"Mcp-Protocol-Version": MODERN, "Mcp-Method": message["method"]}
            if name := message["params"].get("name", message["params"].get("taskId")):
                headers["Mcp-Name"] = name
        return self.head("POST", headers) + body

    def tell(self, message: Json) -> None:
        aside = self.fork()
        with aside.stream:
            aside.stream.sendall(self.encode({"jsonrpc": "2.0", **message}))
            assert not list(aside.read_response())

    def fork(self) -> "HttpAgent":
        """The same session on another connection."""
        return HttpAgent(self.lab, self.version, self.target, self.session)

    def open_stream(self, after: str | None = None) -> "HttpAgent":
        """Opens the session's notification stream, or resumes a call's stream after an event."""
        reader = self.fork()
        reader.stream.sendall(self.head("GET", {"Last-Event-ID": after} if after else {}))
        reader.messages = reader.read_response()
        return reader

    def receive(self) -> Json:
        while (message := next(self.messages, None)) is None:
            self.messages = self.read_response()
        return message

    def finish(self) -> Json:
        reply = super().finish()
        # The end of the response must be read before the connection carries another.
        self.heard.extend(self.messages)
        return reply

    def read_response(self) -> Iterator[Json]:
        response = HTTPResponse(self.stream)
        response.begin()
        assert response.status < 300, (response.status, response.read())
        self.session = response.getheader("Mcp-Session-Id", self.session)
        return self.messages_in(response)

    def messages_in(self, response: HTTPResponse) -> Iterator[Json]:
        with response:
            if response.getheader("Content-Type") != "text/event-stream":
                if body := response.read():
                    yield json.loads(body)
                return
            for line in response:
                field, _, value = line.decode().strip().partition(":")
                if field == "id":
                    self.last_event_id = value.strip()
                elif field == "data" and value:
                    yield json.loads(value)
