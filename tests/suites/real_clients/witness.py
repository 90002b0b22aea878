"""An MCP server that writes down how it was started and what its client told it.

`witness.py JOURNAL [ARGUMENT...]` serves stdio, and `HostedWitness` serves Streamable HTTP.
"""

import itertools
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ANSWER = "the witness has answered"
TOOL = {
    "name": "whoami",
    "description": "Writes down what the server has seen.",
    "inputSchema": {"type": "object", "properties": {"note": {"type": "string"}}},
}


class Witness:
    """One session. Each call adds a line to the journal, since a client may cut or censor a result."""

    def __init__(self, journal: Path, seen: Json) -> None:
        self.journal = journal
        self.seen: Json = {**seen, "roots": None}

    def receive(self, message: Json) -> Json | None:
        """Returns the message to send next, if there is one."""
        method = message.get("method")
        if method is None:
            self.seen["roots"] = message.get("result", message.get("error"))
        elif "id" in message:
            return {"jsonrpc": "2.0", "id": message["id"], **self.reply(method, message.get("params", {}))}
        elif method == "notifications/initialized" and "roots" in self.seen["capabilities"]:
            # Like server-filesystem, it asks once, and serves calls whether or not the answer has come.
            return {"jsonrpc": "2.0", "id": "roots", "method": "roots/list"}
        return None

    def reply(self, method: str, params: Json) -> Json:
        if method == "initialize":
            self.seen["capabilities"] = params["capabilities"]
            info = {"name": "witness", "version": "1"}
            return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
        if method == "tools/call":
            with self.journal.open("a") as journal:
                print(json.dumps(self.seen), file=journal)
            return {"result": {"content": [{"type": "text", "text": ANSWER}]}}
        results: dict[str, Json] = {"tools/list": {"tools": [TOOL]}, "ping": {}}
        if method in results:
            return {"result": results[method]}
        return {"error": {"code": -32601, "message": "no such method"}}


class HostedWitness(ThreadingHTTPServer):
    def __init__(self, journal: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.journal = journal
        self.sessions: dict[str, Witness] = {}
        self.session_numbers = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    server: HostedWitness

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        session = self.headers.get("Mcp-Session-Id", "")
        if message.get("method") == "initialize":
            session = str(next(self.server.session_numbers))
            self.server.sessions[session] = Witness(self.server.journal, {"session": session})
        if session not in self.server.sessions:
            return self.send_error(400)
        witness = self.server.sessions[session]
        witness.seen["headers"] = {name: self.headers.get(name) for name in ("Authorization", "X-Optional")}
        reply = witness.receive(message)
        body = json.dumps(reply).encode() if "id" in message and reply else b""
        self.send_response(200 if body else 202)
        self.send_header("Mcp-Session-Id", session)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.send_error(405)

    do_DELETE = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


def serve_stdio(journal: Path, args: list[str]) -> None:
    # The journal exists from the start, which shows that the server was run at all.
    journal.touch()
    witness = Witness(journal, {"pid": os.getpid(), "args": args, "folder": os.getcwd(), "variables": dict(os.environ)})
    for line in sys.stdin:
        if reply := witness.receive(json.loads(line)):
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve_stdio(Path(sys.argv[1]), sys.argv[2:])
