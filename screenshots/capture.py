"""Makes the pictures in this folder from the running demo.

Usage: python3 screenshots/capture.py target/release/mcpwarden

Needs tmux, Pillow and the DejaVu fonts. It takes about a minute, since it waits for the demo's own faults.
"""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parent
WIDE = (148, 36)
SHORT = (148, 18)
SMALL = (80, 24)
FILM = (112, 30)
PATIENCE_SECONDS = 100
BLOCKS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Palette:
    background: str
    foreground: str
    # Black, red, green, yellow, blue, magenta, cyan and white.
    ansi: tuple[str, ...]


DARK = Palette(
    "#14171d",
    "#d8dee9",
    ("#14171d", "#f4707c", "#8fd18a", "#ecc66f", "#74a8f0", "#c89af2", "#62c8dc", "#d8dee9"),
)
LIGHT = Palette(
    "#fbfaf7",
    "#23272e",
    ("#111318", "#e0484f", "#2f8f46", "#b98200", "#3a6fd0", "#a458d0", "#1b97ad", "#d0d0d0"),
)


@dataclass(frozen=True)
class Pen:
    colour: int | None = None
    background: int | None = None
    bold: bool = False
    faint: bool = False
    underlined: bool = False

    def after(self, parameters: str) -> "Pen":
        """Applies one SGR sequence."""
        pen, codes = self, (int(code or 0) for code in parameters.split(";"))
        for code in codes:
            if code in (38, 48):
                next(codes)
                code += next(codes) - 8
            if code == 0:
                pen = Pen()
            elif code in (1, 2, 4):
                pen = replace(
                    pen,
                    bold=pen.bold or code == 1,
                    faint=pen.faint or code == 2,
                    underlined=pen.underlined or code == 4,
                )
            elif 30 <= code <= 39:
                pen = replace(pen, colour=None if code == 39 else code - 30)
            elif 40 <= code <= 49:
                pen = replace(pen, background=None if code == 49 else code - 40)
        return pen


def cells(screen: str) -> Iterator[tuple[int, int, str, Pen]]:
    pen = Pen()
    for row, line in enumerate(screen.splitlines()):
        column = 0
        for parameters, character in re.findall(r"\x1b\[([\d;]*)m|(.)", line):
            if character:
                yield column, row, character, pen
                column += 1
            else:
                pen = pen.after(parameters)


@cache
def font(size: int, bold: bool) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype("DejaVuSansMono-Bold.ttf" if bold else "DejaVuSansMono.ttf", size)


def halfway(one: str, other: str) -> str:
    pairs = zip(bytes.fromhex(one[1:]), bytes.fromhex(other[1:]), strict=True)
    return "#" + bytes(round(first * 0.55 + second * 0.45) for first, second in pairs).hex()


def picture(screen: str, size: tuple[int, int], palette: Palette = DARK, points: int = 20) -> Image.Image:
    width, height, margin = round(points * 0.6), round(points * 1.3), points
    image = Image.new("RGB", (size[0] * width + 2 * margin, size[1] * height + 2 * margin), palette.background)
    draw = ImageDraw.Draw(image)
    for column, row, character, pen in cells(screen):
        left, top = margin + column * width, margin + row * height
        right, bottom = left + width - 1, top + height - 1
        paper = palette.background if pen.background is None else palette.ansi[pen.background]
        ink = palette.foreground if pen.colour is None else palette.ansi[pen.colour]
        ink = halfway(ink, paper) if pen.faint else ink
        draw.rectangle((left, top, right, bottom), paper)
        if character in BLOCKS[1:]:
            draw.rectangle((left, bottom + 1 - height * BLOCKS.index(character) // 8, right, bottom), ink)
        elif character in "─│╭╮╰╯├└":
            rule(draw, character, (left, top, right, bottom), ink)
        else:
            draw.text((left, top + points), character, ink, font(points, pen.bold), anchor="ls")
        if pen.underlined:
            draw.line((left, bottom - 1, right, bottom - 1), ink)
    return image


def rule(draw: ImageDraw.ImageDraw, character: str, cell: tuple[int, int, int, int], ink: str) -> None:
    """Terminals draw these themselves too, since a font's would not meet across lines."""
    left, top, right, bottom = cell
    x, y = (left + right) // 2, (top + bottom) // 2
    arms = {"─╮╯": (left, y), "─╭╰├└": (right, y), "│╰╯├└": (x, top), "│╭╮├": (x, bottom)}
    for characters, end in arms.items():
        if character in characters:
            draw.line(((x, y), end), ink)


class Demo:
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

    def select(self, server: str) -> None:
        self.press("/", server[:4], "Enter", "h")

    def wait_for(self, *patterns: str) -> str:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            screen = self.screen()
            if all(re.search(pattern, re.sub(r"\x1b\[[\d;]*m", "", screen)) for pattern in patterns):
                return screen
            time.sleep(0.1)
        raise TimeoutError(f"the demo never showed {patterns}:\n{self.screen()}")

    def shoot(self, name: str, *patterns: str, palette: Palette = DARK) -> None:
        image = picture(self.wait_for(*patterns), self.size, palette)
        image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
            FOLDER / f"{name}.png", optimize=True
        )


@contextmanager
def running(binary: Path) -> Iterator[Demo]:
    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(Path(folder) / "tmux")
        size = ["-x", str(FILM[0]), "-y", str(FILM[1])]
        demo.tmux("new-session", "-d", *size, "env", "-u", "NO_COLOR", "LC_ALL=C.UTF-8", str(binary), "demo")
        try:
            yield demo
        finally:
            demo.tmux("kill-server")


def film(demo: Demo) -> list[str]:
    """A breaker opens, one key says why, and it recovers."""
    demo.wait_for(r"postgres +ready")
    screens, asked = [], False
    for _ in range(32):
        screens.append(demo.screen())
        if not asked and "OPEN " in screens[-1]:
            demo.tmux("send-keys", "n")
            asked = True
        time.sleep(0.42)
    return screens


def save_film(screens: list[str]) -> None:
    frames = [picture(screen, FILM, points=15) for screen in screens]
    colours = frames[len(frames) // 2].quantize(64, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=colours, dither=Image.Dither.NONE) for frame in frames)
    first.save(FOLDER / "demo.gif", save_all=True, append_images=rest, duration=500, loop=0, optimize=True)


def stills(demo: Demo) -> None:
    demo.resize(SMALL)
    demo.select("slack")
    demo.shoot("small-light", r"slack: cannot stay up", r"sentry .*HELD", palette=LIGHT)
    demo.resize(WIDE)
    demo.select("postgres")
    demo.shoot("overview", r"OPEN [2-6]s.*\n.*search +unresponsive", r"slack +failed")
    demo.press("Enter")
    demo.shoot("detail", r"opened [2-5]s ago: the trial call failed")
    demo.resize(SHORT)
    demo.press("l", "/", "run_q", "Enter")
    demo.shoot("log", r"ERROR")
    demo.resize(WIDE)
    demo.press("1")
    demo.select("browser")
    demo.press("D", "Tab", "upgrade", "Tab", "30m")
    demo.shoot("drain", r"in flight will finish")
    demo.press("Escape", "v")
    demo.resize(SHORT)
    demo.shoot("evictions", r"over limit")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with running(Path(sys.argv[1]).resolve()) as demo:
        screens = film(demo)
        stills(demo)
    save_film(screens)


if __name__ == "__main__":
    main()
