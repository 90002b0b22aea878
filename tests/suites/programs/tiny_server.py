"""The least that shakes hands and serves one tool, which gives the version of the package that it depends on."""

import importlib
import json
import sys


def main() -> None:
    version = importlib.import_module("tiny_sdk").VERSION
    results = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tiny", "version": version},
        },
        "tools/list": {"tools": [{"name": "version", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": version}]},
        "ping": {},
    }
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            result = results.get(request["method"])
            answer = {"error": {"code": -32601, "message": "no such method"}} if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
