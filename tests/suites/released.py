"""Provides a binary of the first release, which this build must be able to replace and to talk to."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from lab import SUITES

COMMIT = "d7f3a66702037e0c98eedf304d60dd6884340b76"
PROJECT = SUITES.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", PROJECT / "target")).resolve()
FOLDER = TARGET / "released" / COMMIT[:7]
NO_HISTORY = (
    f"This suite builds the released commit {COMMIT[:7]}, which this copy of the project does not have. "
    "In a shallow clone, run `git fetch --unshallow`. Or set MCPWARDEN_RELEASED_BINARY to a binary of that commit."
)


def released_binary() -> Path:
    if named := os.environ.get("MCPWARDEN_RELEASED_BINARY"):
        if not shutil.which(named):
            pytest.fail(f"MCPWARDEN_RELEASED_BINARY is {named}, which is not a program.", pytrace=False)
        return Path(named).resolve()
    binary = FOLDER / "mcpwarden"
    if not binary.exists():
        build(export_source()).rename(binary)
    return binary


def export_source() -> Path:
    archive = subprocess.run(["git", "archive", COMMIT], cwd=PROJECT, capture_output=True)
    if archive.returncode != 0:
        pytest.fail(f"{NO_HISTORY}\n{archive.stderr.decode(errors='replace')}", pytrace=False)
    source = FOLDER / "source"
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    return source


def build(source: Path) -> Path:
    # The two builds share their compiled dependencies, but each has its own folder for the finished binary.
    folders = {"CARGO_BUILD_BUILD_DIR": str(TARGET), "CARGO_TARGET_DIR": str(FOLDER)}
    subprocess.run(["cargo", "build", "--quiet", "--locked"], cwd=source, env=os.environ | folders, check=True)
    return FOLDER / "debug/mcpwarden"
