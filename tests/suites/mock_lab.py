"""A lab whose servers are the mock of tests/mock, and whose installed binary can be replaced."""

import json
import os
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from lab import MOCK_SERVER, Json, Lab, alive, eventually, free_port, listening, signal_descendant


class MockLab(Lab):
    def __init__(self, folder: Path, binary: Path) -> None:
        super().__init__(folder, folder / "bin/mcpwarden")
        (folder / "bin").mkdir()
        (folder / "bin/mock-server").symlink_to(MOCK_SERVER)
        self.env["PATH"] = f"{folder}/bin:/usr/bin:/bin"
        self.stubborn: list[str] = []
        self.install(binary)

    def install(self, binary: Path) -> None:
        """Repoints the link that the supervisor is started by, as a package manager would."""
        draft = self.dir / "bin/draft"
        draft.symlink_to(binary)
        draft.replace(self.binary)

    def install_recorder(self, binary: Path, copy: Path) -> None:
        """Installs a script that copies the handover which it inherits, and then runs the binary."""
        script = copy.with_suffix(".sh")
        # Unlike some other shells, bash leaves blocked the signals that the supervisor has deferred.
        script.write_text(
            "#!/bin/bash\n"
            f'[[ $1 == resume ]] && cat "/proc/self/fd/$2" >{shlex.quote(str(copy))}\n'
            f'exec {shlex.quote(str(binary))} "$@"\n'
        )
        script.chmod(0o700)
        self.install(script)

    def mock(self, name: str, *flags: str, **faults: object) -> Json:
        """The config of a mock that the supervisor starts. It names no path, so it works in any lab."""
        self.set_faults(name, **faults)
        if faults.get("stubborn"):
            self.stubborn.append(name)
        return {"command": "mock-server", "args": ["--dir=${HOME}", f"--name={name}", *flags]}

    def remote_mock(self, name: str, path: str, *flags: str, **faults: object) -> tuple[Json, subprocess.Popen[bytes]]:
        """Starts a mock on a port, and gives its config and its process."""
        port = free_port()
        self.set_faults(name, **faults)
        process = self.spawn(name, [MOCK_SERVER, f"--dir={self.dir}", f"--name={name}", f"--port={port}", *flags])
        eventually(f"{name} listens", lambda: listening(port))
        return {"url": f"{'ws' if path == '/ws' else 'http'}://127.0.0.1:{port}{path}"}, process

    def set_faults(self, name: str, **faults: object) -> None:
        draft = self.dir / "faults.draft"
        draft.write_text(json.dumps(faults))
        draft.replace(self.dir / f"{name}.faults")

    def journal(self, name: str) -> list[Json]:
        path = self.dir / f"{name}.journal"
        # The last piece is empty, or a line that is still being written.
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def seen(self, name: str, method: str) -> list[Json]:
        messages = [entry["message"] or {} for entry in self.journal(name) if entry["event"] == "message"]
        return [message for message in messages if message.get("method") == method]

    def pids(self, name: str) -> list[int]:
        return [entry["pid"] for entry in self.journal(name) if entry["event"] == "start"]

    def expect(self, name: str, state: str) -> None:
        eventually(f"{name} is {state}", lambda: self.server(name)["state"] == state)

    def close(self) -> None:
        # The supervisor would wait out the long grace of each stubborn mock.
        for name in self.stubborn:
            self.set_faults(name)
            for pid in filter(alive, self.pids(name)):
                with suppress(ProcessLookupError):
                    signal_descendant(os.getpid(), pid, signal.SIGKILL)
        super().close()
