"""Draws a terminal's screen, as `tmux capture-pane -e` prints it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from PIL import Image, ImageDraw, ImageFont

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
