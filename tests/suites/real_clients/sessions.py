"""`python -m real_clients.sessions CLIENT HOME` runs a client in two projects, directly and after `import --apply`.

It prints what was seen as JSON. It must be the first process of a new PID namespace, whose end then ends all that it
started, and its network namespace must have only loopback.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from threading import Thread

from lab import BINARY, TIMEOUT, Json, alive, eventually, signal_descendant
from real_clients.clients import CLIENTS, Setting
from real_clients.model import Model, Step
from real_clients.witness import ANSWER, HostedWitness

SECRET_FILE = "outside.txt"


class Sessions:
    def __init__(self, client: str, home: Path) -> None:
        self.home = home
        self.projects = [home / "red", home / "blue"]
        for project in self.projects:
            (project / "notes").mkdir(parents=True)
            (project / "inside.txt").write_text("the text of the file")
        (home / SECRET_FILE).write_text("the text of the file")
        self.model = Model()
        hosted = HostedWitness(home / "hosted.jsonl")
        for server in (self.model, hosted):
            Thread(target=server.serve_forever, daemon=True).start()
        setting = Setting(home, self.projects, self.model.url, f"http://127.0.0.1:{hosted.server_port}/mcp")
        self.invocation = CLIENTS[client](setting)

    def run_in_shell(self, argv: list[str], folder: Path, owner: str) -> str:
        """Each shell has a token and a PATH of its own, so that a server shows whose environment it got."""
        variables = {"HOME": str(self.home), "PATH": f"{os.environ['PATH']}:/{owner}/bin", "PWD": str(folder)}
        variables |= {"LANG": "C.UTF-8", "NOTES_TOKEN": f"token-of-{owner}", "REGION": owner, f"ONLY_{owner}": "1"}
        done = subprocess.run(
            argv,
            cwd=folder,
            env=variables | self.invocation.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, f"{argv} exited with {done.returncode}:\n{done.stdout}"
        return done.stdout

    def session(self, project: Path) -> Json:
        for name in ("journal", "hosted"):
            (self.home / f"{name}.jsonl").write_text("")
        self.model.begin(
            [
                Step("folders", "read_text_file", {"path": str(project / "inside.txt")}),
                Step("folders", "read_text_file", {"path": str(self.home / SECRET_FILE)}),
                Step("hosted", "whoami"),
                Step("journal", "whoami"),
                Step("journal", "whoami", {"note": "again"}, before=self.kill_witness),
            ]
        )
        output = self.run_in_shell(self.invocation.argv, project, project.name)
        results = self.model.results
        assert len(results) == len(self.model.script), f"offered {list(self.model.tools)}, got {results}:\n{output}"
        return {
            "tools": self.model.tools,
            "reads": ["the text of the file" in result for result in results[:2]],
            "answered": [ANSWER in result for result in results[2:]],
            "hosted": self.journal("hosted"),
            "journal": self.journal("journal"),
            "results": results,
        }

    def journal(self, name: str) -> list[Json]:
        # Codex puts a new temporary folder on the PATH in each session.
        text = re.sub(r"codex-arg0\w+", "codex-arg0", (self.home / f"{name}.jsonl").read_text())
        calls = [json.loads(line) for line in text.splitlines()]
        for call in calls:
            for variable in set(self.invocation.session_variables) & set(call.get("variables", [])):
                del call["variables"][variable]
        return calls

    def kill_witness(self) -> None:
        pid = self.journal("journal")[0]["pid"]
        signal_descendant(os.getpid(), pid, signal.SIGKILL)
        eventually("the witness is dead", lambda: not alive(pid))

    def compare(self) -> Json:
        direct = [self.session(project) for project in self.projects]
        said = self.run_in_shell([str(BINARY), "import", "--apply"], self.projects[0], "importer")
        # The first session starts the supervisor, and the later one finds it running.
        applied = [self.session(project) for project in self.projects]
        status = json.loads(self.run_in_shell([str(BINARY), "status", "--json"], self.home, "operator"))
        return {
            "direct": direct,
            "applied": applied,
            "import": said,
            "servers": sorted({row["name"] for row in status["servers"]}),
            "paused_was_run": (self.home / "paused.jsonl").exists(),
        }


def main() -> None:
    assert os.getpid() == 1, "this must run in a PID namespace of its own"
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run with loopback as its only interface"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    json.dump(Sessions(sys.argv[1], Path(sys.argv[2])).compare(), sys.stdout)


if __name__ == "__main__":
    main()
