"""Makes the pictures in this folder from the running demo.

Usage: python3 screenshots/capture.py target/release/mcpwarden

Needs tmux, unshare, Pillow and the DejaVu fonts. It takes about two minutes, since it waits for the demo's own faults.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from draw import DARK, LIGHT, Palette, picture
from PIL import Image

FOLDER = Path(__file__).parent
WIDE = (152, 34)
SMALL = (80, 24)
FILM = (120, 30)
PATIENCE_SECONDS = 100
HOSTS = ("prod-1", "prod-2", "staging")
OUTAGE = r"github: calls are failing[\s\S]*Also, browser"
HANG = r"Diagnosis[^╰]*reindex"


def shows(screen: str, pattern: str) -> bool:
    return re.search(pattern, re.sub(r"\x1b\[[\d;]*m", "", screen)) is not None


class Console:
    def __init__(self, socket: Path) -> None:
        self.socket, self.size = socket, FILM

    def tmux(self, *arguments: str) -> str:
        command = ["tmux", "-u", "-f", "/dev/null", "-S", str(self.socket), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def screen(self) -> str:
        """Looks until two looks agree, since tmux can be caught in the middle of a frame."""
        earlier = None
        while (screen := self.tmux("capture-pane", "-p", "-e", "-N")) != earlier:
            earlier = screen
            time.sleep(0.04)
        return screen

    def press(self, *keys: str) -> None:
        for key in keys:
            self.tmux("send-keys", key)
            time.sleep(0.25)

    def resize(self, size: tuple[int, int]) -> None:
        self.size = size
        self.tmux("resize-window", "-x", str(size[0]), "-y", str(size[1]))
        time.sleep(0.5)

    def leave(self) -> None:
        """Waits for the program to end, since a demo removes its folder last."""
        self.tmux("send-keys", "C-c")
        for _ in range(100):
            try:
                self.tmux("has-session")
            except subprocess.CalledProcessError:
                return
            time.sleep(0.1)
        self.tmux("kill-server")

    def select(self, server: str) -> None:
        self.press("/", server[:4], "Enter", "h")

    def wait_for(self, *patterns: str) -> str:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            screen = self.screen()
            if all(shows(screen, pattern) for pattern in patterns):
                return screen
            time.sleep(0.1)
        raise TimeoutError(f"the console never showed {patterns}:\n{self.screen()}")

    def shoot(self, name: str, *patterns: str, palette: Palette = DARK) -> None:
        image = picture(self.wait_for(*patterns), self.size, palette)
        image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
            FOLDER / f"{name}.png", optimize=True
        )


@contextmanager
def running(*command: str) -> Iterator[Console]:
    with tempfile.TemporaryDirectory() as folder:
        console = Console(Path(folder) / "tmux")
        size = ["-x", str(FILM[0]), "-y", str(FILM[1])]
        console.tmux("new-session", "-d", *size, "env", "-u", "NO_COLOR", "LC_ALL=C.UTF-8", *command)
        try:
            yield console
        finally:
            console.leave()


def demo_command(binary: str, host: str, folder: str = "/tmp") -> list[str]:
    """The demo gets a host name of its own, so that no picture shows this machine's."""
    renamed = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
    return [f"TMPDIR={folder}", *renamed, binary, "demo"]


def film(demo: Console) -> list[tuple[str, int]]:
    """Gives each screen with its milliseconds: an outage, a hang, and the morning after."""
    demo.wait_for(r"postgres +ready")
    demo.select("github")
    frames = [(demo.wait_for(OUTAGE), 4000)]
    demo.select("search")
    for _ in range(2 * PATIENCE_SECONDS):
        if shows(screen := demo.screen(), HANG):
            break
        frames.append((screen, 400))
        time.sleep(0.5)
    # If the first hang was missed, the wait for the next is cut.
    del frames[1:-8]
    frames.append((demo.wait_for(HANG), 4500))
    for keys, pattern in ((["6"], "Incidents"), (["G", "k", "Enter"], "Who was hurt"), (["Enter"], "replay")):
        demo.press(*keys)
        frames.append((demo.wait_for(pattern), 3000))
    return frames


def save_film(frames: list[tuple[str, int]]) -> None:
    images = [picture(screen, FILM, points=15) for screen, _ in frames]
    # All frames share one palette, so that only what changes is stored.
    width, height = images[0].size
    sheet = Image.new("RGB", (width, height * len(images)))
    for index, image in enumerate(images):
        sheet.paste(image, (0, height * index))
    colours = sheet.quantize(96, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=colours, dither=Image.Dither.NONE) for image in images)
    durations = [duration for _, duration in frames]
    first.save(FOLDER / "demo.gif", save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)


def faults(demo: Console) -> None:
    demo.wait_for(r"postgres +ready")
    demo.resize(WIDE)
    demo.select("github")
    demo.shoot("outage", OUTAGE)
    demo.select("search")
    demo.shoot("hang", HANG, r"WHY +It missed")
    demo.resize(SMALL)
    demo.select("slack")
    demo.shoot("small-light", r"slack: cannot stay up", r"sentry .*HELD", palette=LIGHT)
    demo.resize(WIDE)
    demo.select("postgres")
    demo.shoot("overview", r"postgres +ready +OPEN [2-6]s", r"slack +failed")
    demo.press("Enter")
    demo.shoot("detail", r"opened [1-5]s ago")
    demo.press("1")
    demo.select("browser")
    demo.press("D", "Tab", "upgrade", "Tab", "30m")
    demo.shoot("drain", r"upgrade")
    demo.press("Escape")
    time.sleep(1)


def past(demo: Console) -> None:
    demo.resize((WIDE[0], 26))
    demo.press("6", "G", "k", "k")
    demo.shoot("incidents", r"Incident 3: postgres")
    demo.resize(WIDE)
    demo.press("1")
    demo.select("postgres")
    demo.press("t", "3m", "Enter", "7")
    demo.shoot("charts", r"Charts of postgres", r"Memory +last")
    demo.resize((WIDE[0], 31))
    demo.press("1", "t", "19m", "Enter")
    demo.shoot("rewind", r"replay", r"postgres: refusing calls")


def hosts(binary: str) -> str:
    """Each host is a demo of its own, and one console reaches them through their state folders. Gives a frame."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tables = []
        for host in HOSTS:
            (folder / host).mkdir()
            stack.enter_context(running(*demo_command(binary, host, str(folder / host)))).wait_for("postgres")
            (state,) = (folder / host).glob("*/state")
            tables.append(f'[hosts.{host}]\nstate_dir = "{state}"\n')
        config = folder / "config.toml"
        config.write_text("".join(tables))
        console = stack.enter_context(running(binary, "--config", str(config), "--hosts", "all"))
        console.wait_for("3 hosts")
        console.press("/", "github|postgres|search|slack", "Enter", "G", "k", "k")
        failing = r"slack on [23] of 3 hosts: cannot stay up"
        frame = console.wait_for(failing)
        console.resize(WIDE)
        console.shoot("hosts", failing)
        return frame


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    binary = str(Path(sys.argv[1]).resolve())
    with running(*demo_command(binary, HOSTS[0])) as demo:
        frames = film(demo)
    with running(*demo_command(binary, HOSTS[0])) as demo:
        faults(demo)
        past(demo)
    save_film([*frames, (hosts(binary), 4000)])


if __name__ == "__main__":
    main()
