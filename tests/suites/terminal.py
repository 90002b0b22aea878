"""A program in a real terminal, on a tmux server of its own."""

import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from lab import Lab, eventually


class Terminal:
    def __init__(self, lab: Lab, argv: Sequence[str | Path]) -> None:
        # A socket's path must be short, and pytest's folders are not.
        self.lab, self.socket = lab, Path(lab.cleanup.enter_context(tempfile.TemporaryDirectory())) / "tmux"
        script = f'{shlex.join(map(str, argv))}; echo "exit=$?"; read -r _'
        self.tmux("new-session", "-d", "-x", "130", "-y", "32", "sh", "-c", script)
        lab.cleanup.callback(self.tmux, "kill-server")

    def tmux(self, *arguments: str) -> str:
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", str(self.socket), *arguments]
        return subprocess.run(argv, env=self.lab.env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def press(self, *keys: str) -> None:
        self.tmux("send-keys", *keys)

    def confirm(self, key: str) -> None:
        """Presses an action's key, and `y` once the question has been asked."""
        self.press(key)
        # Keys that arrive together may be taken for a paste.
        time.sleep(0.5)
        self.press("y")

    def screen(self) -> str:
        return self.tmux("capture-pane", "-p")

    def shows(self, *words: str) -> bool:
        """Whether one line has all the words, in any letter case."""
        return any(all(word.lower() in line for word in words) for line in self.screen().lower().splitlines())

    def expect(self, *words: str, shown: bool = True) -> None:
        try:
            eventually("", lambda: self.shows(*words) == shown)
        except AssertionError:
            raise AssertionError(f"{words} {'never came' if shown else 'stayed'}:\n{self.screen()}") from None
