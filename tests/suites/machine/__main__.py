"""Keeps the machine booted in a folder until Ctrl-C, so that single tests can be run in it again and again."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

from machine.qemu import booted

folder = Path(sys.argv[1]).resolve()
folder.mkdir(exist_ok=True)
with suppress(KeyboardInterrupt), booted(folder):
    print(f"export MCPWARDEN_MACHINE={folder}", flush=True)
    signal.pause()
