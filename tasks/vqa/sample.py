"""The built-in sample: GIF files of a moving and a still shape, and questions about them.

Colours, shapes and directions are drawn independently, so a question alone says little. A path is
as likely as its reverse, so no set of frames shows a direction without its order.
"""

import csv
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw

from raytrain.storage import cache
from raytrain.task import OnProgress

VERSION = 1
SIDE = 64
COLOURS = {
    "red": (230, 50, 50),
    "green": (50, 200, 70),
    "blue": (70, 110, 255),
    "yellow": (240, 220, 50),
}
SHAPES = ("square", "ring", "cross")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
PALETTE = [16, 16, 24, *(channel for colour in COLOURS.values() for channel in colour)]


@dataclass(frozen=True)
class Thing:
    colour: str
    shape: str
    direction: str
    radius: int
    middle: tuple[float, float]
    travel: float

    def centre(self, time: float) -> tuple[int, int]:
        """`time` runs from 0 to 1."""
        (x, y), (right, down) = self.middle, DIRECTIONS[self.direction]
        moved = (time - 0.5) * self.travel
        return round(x + right * moved), round(y + down * moved)

    def draw(self, canvas: ImageDraw.ImageDraw, time: float) -> None:
        (x, y), r, ink = self.centre(time), self.radius, 1 + list(COLOURS).index(self.colour)
        if self.shape == "square":
            canvas.rectangle((x - r, y - r, x + r, y + r), ink)
        elif self.shape == "ring":
            canvas.ellipse((x - r, y - r, x + r, y + r), outline=ink, width=3)
        else:
            canvas.rectangle((x - r, y - 2, x + r, y + 2), ink)
            canvas.rectangle((x - 2, y - r, x + 2, y + r), ink)


def _thing(colour: str, shape: str, travel: float, draw: random.Random) -> Thing:
    direction, radius = draw.choice(list(DIRECTIONS)), draw.randint(8, 10)
    margins = (radius + abs(axis) * travel / 2 for axis in DIRECTIONS[direction])
    x, y = (draw.uniform(margin, SIDE - 1 - margin) for margin in margins)
    return Thing(colour, shape, direction, radius, (x, y), travel)


def _scene(draw: random.Random) -> list[Thing]:
    """A moving thing and a still one, which differ in colour and shape and never touch."""
    colours, shapes = draw.sample(list(COLOURS), 2), draw.sample(SHAPES, 2)
    while True:
        moving = _thing(colours[0], shapes[0], draw.uniform(32, 42), draw)
        path = [moving.centre(tenth / 10) for tenth in range(11)]
        still = _thing(colours[1], shapes[1], 0, draw)
        x, y = still.centre(0)
        if all(max(abs(x - a), abs(y - b)) > moving.radius + still.radius for a, b in path):
            return [moving, still]


def _questions(moving: Thing, draw: random.Random) -> list[tuple[str, str, str]]:
    looks = [
        ("What colour is the moving shape?", moving.colour, "colour"),
        ("Which shape is moving?", moving.shape, "shape"),
    ]
    return [
        (f"Which way does the {moving.colour} shape move?", moving.direction, "motion"),
        draw.choice(looks),
    ]


def _write_gif(things: list[Thing], length: int, path: Path) -> None:
    frames = []
    for number in range(length):
        frames.append(frame := Image.new("P", (SIDE, SIDE)))
        frame.putpalette(PALETTE)
        for thing in things:
            thing.draw(ImageDraw.Draw(frame), number / (length - 1))
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=80, loop=0, optimize=False
    )


def _build(videos: int, seed: int, progress: OnProgress, folder: Path) -> None:
    (folder / "gifs").mkdir()
    held = max(1, videos // 8)
    tables: dict[str, list[tuple[str, ...]]] = {"test": [], "val": [], "train": []}
    for number in range(videos):
        draw = random.Random(f"{seed} {number}")
        things, name = _scene(draw), f"gifs/{number:05d}.gif"
        _write_gif(things, draw.randint(15, 17), folder / name)
        split = list(tables)[min(2, number // held)]
        tables[split] += [(name, *question) for question in _questions(things[0], draw)]
        progress("Drawing the sample", number + 1, videos)
    for split, rows in tables.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("video", "question", "answer", "type"), *rows])


def sample_folder(root: Path, videos: int, seed: int, progress: OnProgress) -> Path:
    key = (VERSION, videos, seed)
    return cache.entry(root, "vqa-sample", key, partial(_build, videos, seed, progress))
