"""HTTPS and WSS servers are reached only if the host trusts their certificate."""

import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress

import pytest

from lab import BINARY, Lab, eventually, free_port, listening


def certify(lab: Lab, name: str) -> None:
    """Makes NAME.pem, which is self-signed for localhost, and NAME.key."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
    extensions = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:FALSE"]
    command = ["openssl", "req", "-x509", "-subj", f"/CN={name}", "-out", f"{name}.pem", *key, *extensions]
    subprocess.run(command, cwd=lab.dir, check=True, capture_output=True)


def behind_tls(lab: Lab, plain_port: int, client: str | None = None) -> int:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(lab.dir / "server.pem", lab.dir / "server.key")
    if client:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(lab.dir / f"{client}.pem")

    class Terminator(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as outer,
                socket.create_connection(("127.0.0.1", plain_port)) as inner,
            ):
                while data := (source := select.select([outer, inner], [], [])[0][0]).recv(1 << 16):
                    (inner if source is outer else outer).sendall(data)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Terminator)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    lab.cleanup.enter_context(server)
    lab.cleanup.callback(server.shutdown)
    return server.server_address[1]


@pytest.mark.parametrize(
    ("trusted", "host", "reachable"),
    [("server", "localhost", True), ("other", "localhost", False), ("server", "127.0.0.1", False)],
)
def test_the_certificate_must_be_trusted_and_name_the_host(lab: Lab, trusted: str, host: str, reachable: bool) -> None:
    certify(lab, "server")
    certify(lab, "other")
    plain = free_port()
    lab.spawn("mock", [BINARY.parent / "examples/mock-server", f"--dir={lab.dir}", "--name=api", f"--port={plain}"])
    eventually("the mock listens", lambda: listening(plain))
    address = f"{host}:{behind_tls(lab, plain)}"
    lab.env["SSL_CERT_FILE"] = str(lab.dir / f"{trusted}.pem")
    urls = {"http": f"https://{address}/mcp", "sse": f"https://{address}/sse", "ws": f"wss://{address}/ws"}
    lab.serve({name: {"url": url} for name, url in urls.items()})

    def settled() -> bool:
        rows = lab.status()["servers"]
        return all(row["state"] == "ready" if reachable else "certificate" in (row["last_error"] or "") for row in rows)

    eventually("each server is ready" if reachable else "each certificate is refused", settled)
    assert ("initialize" in (lab.dir / "api.journal").read_text()) == reachable


def test_a_servers_own_certificates_override_the_environment(lab: Lab) -> None:
    for name in ("server", "other", "client"):
        certify(lab, name)
    (lab.dir / "both.pem").write_text((lab.dir / "client.key").read_text() + (lab.dir / "client.pem").read_text())
    plain = free_port()
    lab.spawn("mock", [BINARY.parent / "examples/mock-server", f"--dir={lab.dir}", "--name=api", f"--port={plain}"])
    eventually("the mock listens", lambda: listening(plain))
    url = f"https://localhost:{behind_tls(lab, plain, client='client')}/mcp"
    lab.env["SSL_CERT_FILE"] = str(lab.dir / "server.pem")
    identity = {"client_cert": str(lab.dir / "both.pem")}
    lab.serve(
        {
            "known": {"url": url, "ca_file": str(lab.dir / "server.pem"), **identity},
            "distrusting": {"url": url, "ca_file": str(lab.dir / "other.pem"), **identity},
            "anonymous": {"url": url},
        }
    )

    def rows() -> dict[str, str]:
        return {row["name"]: row["last_error"] or row["state"] for row in lab.status()["servers"]}

    eventually("each has been tried", lambda: "starting" not in rows().values())
    assert rows()["known"] == "ready"
    assert "ca_file" in rows()["distrusting"]
    assert rows()["anonymous"] != "ready"
