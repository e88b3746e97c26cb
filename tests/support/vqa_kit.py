"""What the tests of video question answering share."""

import csv
from pathlib import Path

from PIL import Image

from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides

ALL = "data.val=none data.test=none"
ROWS = [(f"clips/{n % 12}.gif", f"What is {n % 5}?", "abc"[n % 3]) for n in range(36)]


def task_for(settings):
    return registry.configure(parse_overrides(f"task=vqa data.frame_size=16 {settings}".split()))


def prepare(settings, cache="cache"):
    task = task_for(settings)
    return task, task.prepare(Path(cache).resolve(), lambda *progress: None)


def split(settings, name="train", cache="cache"):
    task, prepared = prepare(settings, cache)
    return task.open(prepared.folder, name)


def table(name, rows, header=("video", "question", "answer")):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def draw_clips():
    Path("clips").mkdir()
    for number in range(12):
        first, *rest = (Image.new("RGB", (8, 8), (20 * number, 40 * n, 0)) for n in range(6))
        first.save(f"clips/{number}.gif", save_all=True, append_images=rest)
