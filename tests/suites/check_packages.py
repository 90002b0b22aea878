"""Installs each package outside the checkout and uses it. pytest runs this file only when it is named."""

import json
import re
import subprocess
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import pytest

from lab import PYTHON_BIN, Lab
from released import TARGET
from terminal import Terminal


def package(pattern: str) -> Path:
    found = list((TARGET / "packages").glob(pattern))
    assert len(found) == 1, f"run deploy/packages/build first; {pattern} matches {found}"
    return found[0]


def install_tarball(folder: Path) -> Path:
    subprocess.run(["tar", "-xf", package("*.tar.gz"), "--strip-components=1", "-C", folder], check=True)
    return folder / "bin/mcpwarden"


def install_deb(folder: Path) -> Path:
    subprocess.run(["dpkg-deb", "--extract", package("*.deb"), folder], check=True)
    return folder / "usr/bin/mcpwarden"


def install_wheel(folder: Path) -> Path:
    install: list[str | Path] = ["uv", "tool", "install", "--offline", "--python", PYTHON_BIN / "python"]
    install.append(package("*.whl"))
    subprocess.run(install, env={"HOME": str(folder), "PATH": str(PYTHON_BIN)}, check=True)
    return folder / ".local/bin/mcpwarden"


@pytest.mark.parametrize("install", [install_tarball, install_deb, install_wheel])
def test_a_package_runs_the_demo_and_a_real_server(install: Callable[[Path], Path], tmp_path: Path) -> None:
    with closing(Lab(tmp_path, install(tmp_path))) as lab:
        demo = Terminal(lab, [lab.binary, "demo"])
        demo.expect("ready", "closed")
        demo.press("q")
        demo.expect("exit=0")

        lab.serve({"time": {"command": PYTHON_BIN / "mcp-server-time"}})
        assert "+09:00" in lab.command("call", "time", "get_current_time", json.dumps({"timezone": "Asia/Tokyo"}))


def test_the_binary_needs_no_glibc_newer_than_2_28(tmp_path: Path) -> None:
    needs = subprocess.check_output(["readelf", "--version-info", install_tarball(tmp_path)], text=True)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 28


def test_the_debs_units_run_its_binary_and_it_has_a_man_page_and_completions(tmp_path: Path) -> None:
    install_deb(tmp_path)
    for kind in "system", "user":
        unit = (tmp_path / f"usr/lib/systemd/{kind}/mcpwarden.service").read_text()
        assert set(re.findall(r"^Exec\w+=-?(\S+)", unit, re.MULTILINE)) == {"/usr/bin/mcpwarden"}
    for name in "man/man1/mcpwarden.1.gz", "bash-completion/completions/mcpwarden", "zsh/vendor-completions/_mcpwarden":
        assert (tmp_path / "usr/share" / name).stat().st_size > 1000


def test_import_refuses_to_point_clients_into_the_cache_of_uvx(lab: Lab) -> None:
    client = lab.dir / ".cursor/mcp.json"
    client.parent.mkdir()
    client.write_text(before := json.dumps({"mcpServers": {"time": {"command": str(PYTHON_BIN / "mcp-server-time")}}}))
    uvx = ["--offline", "--python", str(PYTHON_BIN / "python"), "--from", str(package("*.whl")), "mcpwarden"]
    done = lab.run(*uvx, "import", "--apply", binary=PYTHON_BIN / "uvx")
    assert done.returncode != 0 and "uv tool install" in done.stderr, done
    assert client.read_text() == before
