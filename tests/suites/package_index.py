"""A Python index and an npm registry on one loopback port, with a server that depends on any version of `tiny-sdk`."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab import PROGRAMS, Json


def wheel(name: str, version: str, code: str, metadata: str, script: str) -> bytes:
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr(f"{module}.py", code)
        files.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}")
        files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{script}")
        files.writestr(f"{info}/RECORD", "")
    return archive.getvalue()


def tarball(manifest: Json, code: str) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as files:
        for name, text in {"package.json": json.dumps(manifest), "index.js": code}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size, entry.mode = len(text.encode()), 0o755
            files.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


class Index(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files: dict[str, bytes] = {}
        self.documents: dict[str, Json] = {}
        long_ago = datetime.now(UTC) - timedelta(days=30)
        code = (PROGRAMS / "tiny_server.py").read_text()
        built = wheel("tiny-server", "1.0.0", code, "Requires-Dist: tiny-sdk\n", "tiny-server = tiny_server:main\n")
        self.add_wheel("tiny-server", "1.0.0", built, long_ago)
        manifest = {"name": "tiny-server", "version": "1.0.0", "dependencies": {"tiny-sdk": "*"}}
        manifest["bin"] = {"tiny-server": "index.js"}
        self.add_tarball(manifest, (PROGRAMS / "tiny_server.cjs").read_text(), long_ago)
        self.publish_sdk("1.0.0", long_ago, works=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish_sdk(self, version: str, at: datetime, works: bool) -> None:
        python = f"VERSION = '{version}'" if works else "raise ImportError('the old API is gone')"
        self.add_wheel("tiny-sdk", version, wheel("tiny-sdk", version, python, "", ""), at)
        script = f"exports.version = '{version}'" if works else "throw new Error('the old API is gone')"
        self.add_tarball({"name": "tiny-sdk", "version": version}, script, at)

    def add_wheel(self, name: str, version: str, content: bytes, at: datetime) -> None:
        filename = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        self.files[f"/{filename}"] = content
        page = self.documents.setdefault(f"/simple/{name}/", {"meta": {"api-version": "1.1"}, "name": name})
        entry = {"filename": filename, "url": f"{self.url}/{filename}", "hashes": {}, "upload-time": at.isoformat()}
        page.setdefault("files", []).append(entry)

    def add_tarball(self, manifest: Json, code: str, at: datetime) -> None:
        name, version, content = manifest["name"], manifest["version"], tarball(manifest, code)
        self.files[path := f"/{name}-{version}.tgz"] = content
        page = self.documents.setdefault(f"/{name}", {"name": name, "versions": {}, "time": {}})
        dist = {"tarball": self.url + path, "shasum": hashlib.sha1(content).hexdigest()}
        page["versions"][version] = {**manifest, "dist": dist}
        page["time"][version] = at.isoformat()
        page["dist-tags"] = {"latest": version}


class Handler(BaseHTTPRequestHandler):
    server: Index

    def do_GET(self) -> None:
        document = self.server.documents.get(self.path)
        body = json.dumps(document).encode() if document else self.server.files.get(self.path, b"")
        is_python = self.path.startswith("/simple/")
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json" if is_python else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-cache")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        pass
