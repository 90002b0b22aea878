"""Boots the Debian machine, and runs commands in it through qemu's guest agent."""

import base64
import hashlib
import json
import shlex
import socket
import subprocess
import tarfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path, PurePath

from lab import CACHE, Json, end, eventually

HERE = Path(__file__).resolve().parent
# How long anything may take on an emulated processor. Only a failing test waits for all of it.
TIMEOUT = 600.0
PARCEL_BYTES = 1 << 30
# The last four only save time. With `norandmaps`, qemu translates a program's code once and not at each start.
KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 quiet norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests"


def image() -> Path:
    """Makes the machine's files, unless this version of the script has made them before."""
    script = HERE / "make-image"
    folder = CACHE / f"machine-{hashlib.sha256(script.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        subprocess.run([script, folder], check=True)
    return folder


@contextmanager
def booted(folder: Path) -> Iterator[None]:
    """Runs the machine with no network. Its sockets and log are in `folder`, and what it writes is thrown away."""
    files = image()
    with open(folder / "parcel", "wb") as parcel:
        parcel.truncate(PARCEL_BYTES)
    options = [
        *("-nodefaults", "-no-reboot", "-display", "none", "-nic", "none", "-accel", "tcg", "-m", "2G"),
        # While it is busy its clock counts instructions, so that a loaded host trips none of the timeouts inside.
        *("-icount", "shift=0"),
        *("-kernel", f"{files}/kernel", "-initrd", f"{files}/initrd", "-append", KERNEL_OPTIONS),
        *("-drive", f"file={files}/disk,format=raw,if=virtio,snapshot=on"),
        *("-drive", "file=parcel,format=raw,if=virtio,readonly=on"),
        *("-serial", "file:console.log", "-device", "virtio-rng", "-device", "virtio-serial"),
        *("-chardev", "socket,id=agent,path=agent,server=on,wait=off"),
        *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
    ]
    qemu = subprocess.Popen(["qemu-system-x86_64", *options], cwd=folder, stdin=subprocess.DEVNULL)
    try:
        eventually("qemu listens", (folder / "agent").exists)
        yield
    finally:
        end(qemu)


class Machine:
    """A connection to the machine that was booted in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT)
        self.socket.connect(str(folder / "agent"))
        self.replies = self.socket.makefile("rb")
        # qemu holds this back until the agent has started. Replies to an earlier connection may come first.
        token = time.time_ns() % 2**31
        self.send("guest-sync", {"id": token})
        try:
            while str(token).encode() not in self.replies.readline():
                pass
        except TimeoutError:
            raise AssertionError(f"the machine did not boot:\n{(folder / 'console.log').read_text()}") from None

    def close(self) -> None:
        self.replies.close()
        self.socket.close()

    def send(self, command: str, arguments: Json) -> None:
        self.socket.sendall(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")

    def ask(self, command: str, arguments: Json) -> Json:
        self.send(command, arguments)
        reply = json.loads(self.replies.readline())
        assert "return" in reply, reply
        return dict(reply["return"])

    def attempt(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs a shell script as root, up to its first command that fails."""
        environment = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root"]
        request = {"path": "/bin/sh", "arg": ["-ec", script], "env": environment, "capture-output": True}
        started, began = self.ask("guest-exec", request), time.monotonic()
        while not (status := self.ask("guest-exec-status", started))["exited"]:
            waited = time.monotonic() - began
            assert waited < TIMEOUT, f"`{script}` did not end"
            # Each question takes the machine's one processor from the script.
            time.sleep(min(0.05 + waited / 4, 2))
        out, err = (base64.b64decode(status.get(key, "")).decode(errors="replace") for key in ("out-data", "err-data"))
        return subprocess.CompletedProcess(script, status.get("exitcode", -1), out, err)

    def run(self, script: str) -> str:
        """Gives the output of a script that must succeed."""
        done = self.attempt(script)
        assert done.returncode == 0, f"`{script}` failed:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).returncode == 0

    def wait_until(self, condition: str, seconds: int = 60) -> None:
        """Waits for a shell's condition to hold, by the machine's own clock."""
        self.run(f"for _ in $(seq {seconds * 2}); do if {condition}; then exit; fi; sleep 0.5; done; exit 1")

    def wait_until_gone(self, pid: int) -> None:
        self.wait_until(f"[ ! -e /proc/{pid} ]")

    def write(self, file: PurePath, text: str) -> None:
        self.run(f"mkdir -p {file.parent}; printf %s {shlex.quote(text)} >{file}")

    def receive(self, files: Mapping[str, Path]) -> None:
        """Copies files to these paths in the machine, as an archive on its second disk."""
        with open(self.folder / "parcel", "r+b") as parcel, tarfile.open(fileobj=parcel, mode="w") as archive:
            archive.dereference = True
            for name, file in files.items():
                archive.add(file, name)
        self.run("blockdev --flushbufs /dev/vdb; tar --extract --touch --no-same-owner -f /dev/vdb -C /")


@contextmanager
def connected(folder: Path) -> Iterator[Machine]:
    with closing(Machine(folder)) as machine:
        yield machine
