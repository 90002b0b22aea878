"""The client that the conformance suite's OAuth scenarios run: a user who logs in whenever mcpwarden asks for it."""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import closing
from pathlib import Path

from lab import BINARY, TIMEOUT, Json, Lab

MAX_LOGINS = 3
# The name under which the suite's issuer expects a client that has a metadata document. Nobody fetches it.
METADATA_DOCUMENT = "https://conformance-test.local/client-metadata.json"
BROWSER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def login_flags(lab: Lab) -> list[str]:
    if os.environ["MCP_CONFORMANCE_SCENARIO"] == "auth/basic-cimd":
        return ["--client-id", METADATA_DOCUMENT]
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    if "client_id" not in context:
        return []
    (lab.dir / "secret").write_text(context["client_secret"])
    return ["--client-id", context["client_id"], "--client-secret-file", "secret"]


def log_in(lab: Lab) -> None:
    argv = [str(BINARY), "login", "api", *login_flags(lab)]
    with subprocess.Popen(argv, env=lab.env, cwd=lab.dir, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as login:
        try:
            if login.stdout and (address := login.stdout.readline().decode().strip()):
                BROWSER.open(address, timeout=TIMEOUT).close()
            if login.wait(TIMEOUT) != 0:
                sys.exit("the login failed")
        finally:
            login.kill()


def request(lab: Lab, method: str, **params: object) -> Json:
    version = "2026-07-28"
    meta = {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers |= {"MCP-Protocol-Version": version, "Mcp-Method": method}
    if "name" in params:
        headers["Mcp-Name"] = str(params["name"])
    with BROWSER.open(urllib.request.Request(lab.url("api"), json.dumps(body).encode(), headers), timeout=TIMEOUT) as r:
        return dict(json.load(r))


def needs_auth(lab: Lab) -> bool:
    replies = (request(lab, "tools/list"), request(lab, "tools/call", name="test-tool", arguments={}))
    print(*replies, sep="\n", file=sys.stderr)
    return "needs_auth" in json.dumps(replies)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Lab(Path(folder))) as lab:
        lab.serve({"api": {"url": sys.argv[-1]}})
        for _ in range(MAX_LOGINS):
            if not needs_auth(lab):
                return
            log_in(lab)
        sys.exit("the server still wants a login")


if __name__ == "__main__":
    main()
