import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from lab import CACHE, Lab

NODE = "nodejs=22.22.3"


@pytest.fixture
def lab(tmp_path: Path) -> Iterator[Lab]:
    with closing(Lab(tmp_path)) as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
    """For a fleet that is slow to start, and that a file's tests can share."""
    with closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        yield lab


@pytest.fixture(scope="session")
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture(scope="session")
def node() -> Path:
    """The conformance suite needs Node 22: the system's if it is that new, and otherwise conda-forge's."""
    if system := shutil.which("node"):
        version = subprocess.check_output([system, "--version"], text=True)
        if int(version.lstrip("v").split(".")[0]) >= 22:
            return Path(system)
    prefix = CACHE / "node22"
    if not (prefix / "bin/node").exists():
        assert shutil.which("micromamba"), "install Node 22 or newer, or micromamba to fetch it"
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", NODE], check=True)
    return prefix / "bin/node"
