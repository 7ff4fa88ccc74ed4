#!/usr/bin/env python3
"""Turns a captured screen into a picture. Needs pyte, Pillow and DejaVu Sans Mono.

tmux capture-pane -e -p | tests/tools/screenshot.py - screen.png
"""

import argparse
import sys
from pathlib import Path

import pyte
from PIL import Image, ImageColor, ImageDraw, ImageFont

NAMED = {
    "black": "#000000",
    "red": "#cd3131",
    "green": "#0dbc79",
    "brown": "#d7ba2f",
    "blue": "#2472c8",
    "magenta": "#bc3fbc",
    "cyan": "#11a8cd",
    "white": "#c0c0c0",
    "brightblack": "#767676",
    "brightred": "#f14c4c",
    "brightgreen": "#23d18b",
    "brightbrown": "#f5f543",
    "brightblue": "#3b8eea",
    "brightmagenta": "#d670d6",
    "brightcyan": "#29b8db",
    "brightwhite": "#ffffff",
}
SHADES = {"░": 1, "▒": 2, "▓": 3}
# The arms of each box-drawing character: left, right, up, down.
ARMS = {
    "─": "lr",
    "│": "ud",
    "┌": "rd",
    "┐": "ld",
    "└": "ru",
    "┘": "lu",
    "╭": "rd",
    "╮": "ld",
    "╰": "ru",
    "╯": "lu",
    "├": "rud",
    "┤": "lud",
    "┬": "lrd",
    "┴": "lru",
    "┼": "lrud",
}


class Screen(pyte.Screen):
    """pyte has no faint text, so it is kept as the blink attribute, which vramscope never uses."""

    def select_graphic_rendition(self, *codes, **options):
        left, kept = list(codes), []
        while left:
            code = left.pop(0)
            if code in (38, 48) and left:
                count = 2 if left[0] == 5 else 4
                kept += [code, *left[:count]]
                del left[:count]
            else:
                kept += {2: [5], 22: [22, 25]}.get(code, [code])
        super().select_graphic_rendition(*kept, **options)


def parse(capture):
    lines = capture.removesuffix("\n").split("\n")
    screen = Screen(1000, len(lines))
    pyte.Stream(screen).feed("\r\n".join(lines))
    return screen


def colour(name, default):
    return ImageColor.getrgb(default if name == "default" else NAMED.get(name, f"#{name}"))


def draw_shape(draw, char, box, ink):
    """Draws blocks and lines to the cell's very edges, as terminals do. False for any other character."""
    left, top, right, bottom = box
    width, height = right - left + 1, bottom - top + 1
    if "▁" <= char <= "█":
        draw.rectangle((left, bottom + 1 - round(height * (ord(char) - 0x2580) / 8), right, bottom), ink)
    elif "▉" <= char <= "▏":
        draw.rectangle((left, top, left - 1 + round(width * (0x2590 - ord(char)) / 8), bottom), ink)
    elif char == "▖":
        draw.rectangle((left, top + height // 2, left + width // 2 - 1, bottom), ink)
    elif char == "▀":
        draw.rectangle((left, top, right, top + height // 2 - 1), ink)
    elif char in SHADES:
        dots = [(x, y) for x in range(left, right + 1) for y in range(top, bottom + 1)]
        draw.point([(x, y) for x, y in dots if (0, 2, 3, 1)[x // 2 % 2 + y // 2 % 2 * 2] < SHADES[char]], ink)
    elif char in ARMS:
        x, y = left + width // 2, top + height // 2
        ends = {"l": (left, y), "r": (right, y), "u": (x, top), "d": (x, bottom)}
        for arm in ARMS[char]:
            draw.line(((x, y), ends[arm]), ink)
    else:
        return False
    return True


def picture(screen, size, light):
    regular, bold = (ImageFont.truetype(f"DejaVuSansMono{face}.ttf", size) for face in ("", "-Bold"))
    width, height, margin = round(regular.getlength("M")), sum(regular.getmetrics()), size // 2
    foreground, background = ("#1f1f1f", "#ffffff") if light else ("#d8d8d8", "#14161b")
    columns = max(len(line.rstrip()) for line in screen.display) + 1
    image = Image.new("RGB", (columns * width + 2 * margin, screen.lines * height + 2 * margin), background)
    draw = ImageDraw.Draw(image)
    for row in range(screen.lines):
        # Right to left, so that a wide character is not painted over by its second cell.
        for column in reversed(range(columns)):
            cell = screen.buffer[row][column]
            ink, paper = colour(cell.fg, foreground), colour(cell.bg, background)
            if cell.reverse:
                ink, paper = paper, ink
            if cell.blink:
                ink = tuple((3 * a + 2 * b) // 5 for a, b in zip(ink, paper))
            left, top = margin + column * width, margin + row * height
            box = (left, top, left + width - 1, top + height - 1)
            draw.rectangle(box, paper)
            if len(cell.data) != 1 or not draw_shape(draw, cell.data, box, ink):
                draw.text((left, top), cell.data, ink, bold if cell.bold else regular)
    return image


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capture", help="text with colour codes; - is standard input")
    parser.add_argument("picture", help="the PNG to write")
    parser.add_argument("--size", type=int, default=15, help="font size in pixels")
    parser.add_argument("--light", action="store_true", help="a light background")
    args = parser.parse_args()
    capture = sys.stdin.buffer.read() if args.capture == "-" else Path(args.capture).read_bytes()
    picture(parse(capture.decode(errors="replace")), args.size, args.light).save(args.picture, optimize=True)


if __name__ == "__main__":
    main()
