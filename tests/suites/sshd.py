"""A real sshd on a loopback port, with throwaway keys and its own config, and an ssh that trusts it."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from lab import BINARY, Lab, eventually, free_port, listening

HOST = "warden-host"
# A shell's start-up files may print anything: colours, bytes that are not UTF-8, a line that does not end.
GREETING = r"printf 'Welcome to \033[1mprod\033[0m, caf\351\n{\"motd\": true}\nno mail'"


def script(path: Path, body: str) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def start_sshd(lab: Lab) -> int:
    """Its sessions are greeted, have mcpwarden on their PATH, and find the lab's supervisor."""
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", lab.dir / key], check=True)
    remote = {"PATH": f"{BINARY.parent}:/usr/bin:/bin", "LANG": "C.UTF-8", "MCPWARDEN_STATE_DIR": str(lab.state)}
    exports = shlex.join(f"{name}={value}" for name, value in remote.items())
    shell = script(lab.dir / "shell", f'{GREETING}\nexec env {exports} sh -c "$SSH_ORIGINAL_COMMAND"')
    port = free_port()
    (lab.dir / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {lab.dir}/host_key
        AuthorizedKeysFile {lab.dir}/user_key.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        PermitUserRC no
        DisableForwarding yes
        SetEnv HOME={lab.dir}
        ForceCommand {shell}
    """)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(0o755, exist_ok=True)
    sshd = lab.spawn("sshd", [shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-e", "-f", lab.dir / "sshd_config"])
    eventually("sshd listens", lambda: sshd.poll() is not None or listening(port))
    assert sshd.poll() is None, lab.log("sshd")
    return port


def trust_sshd(lab: Lab, port: int) -> Lab:
    """Gives a machine with no supervisor, whose ssh takes every name to that port and not to the account's hosts."""
    (lab.dir / "laptop").mkdir()
    laptop = Lab(lab.dir / "laptop")
    lab.cleanup.callback(laptop.close)
    (laptop.dir / "known_hosts").write_text(f"{HOST} {(lab.dir / 'host_key.pub').read_text()}")
    (laptop.dir / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        Port {port}
        HostKeyAlias {HOST}
        IdentityFile {lab.dir}/user_key
        IdentitiesOnly yes
        UserKnownHostsFile {laptop.dir}/known_hosts
        RequestTTY force
    """)
    ssh = script(laptop.dir / "bin/ssh", f'exec {shutil.which("ssh")} -F {laptop.dir}/ssh_config "$@"')
    laptop.env["PATH"] = f"{ssh.parent}:{laptop.env['PATH']}"
    return laptop
