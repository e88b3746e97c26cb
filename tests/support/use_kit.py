"""Small trained runs of every task, made once, whose data and cache are gone."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
from harness import raytrain
from PIL import Image

from raytrain.tasks.translation.sample import pairs

SETTINGS = {
    "mine": "task=mine.py train.steps=30 train.eval_every=10 checkpoint.every=10",
    "text": "task=federated federated.clients=2 model.width=8 train.steps=4",
    "numbers": "task=federated federated.clients=2 train.steps=20 optim.lr=0.3",
    "images": "task=federated model.name=logreg federated.clients=2 train.steps=4",
    "bpr": "task=recommendation model.width=8 train.steps=5",
    "sasrec": "task=recommendation model.name=sasrec model.width=8 model.hidden=8 train.steps=5",
    "labelled": "task=recommendation model.name=neumf eval.mode=labelled train.steps=5",
    "translation": "task=translation data.source=en data.target=qaa data.vocabulary_size=150 "
    "model.width=16 model.layers=1 model.feedforward=16 train.steps=25 optim.lr=0.02 "
    "train.batch_size=8 train.eval_every=25 checkpoint.every=25 "
    "decode.beam=2 decode.max_ratio=0.5",
    "vqa": "task=vqa data.frame_size=16 model.width=16 model.feedforward=16 model.video_width=16 "
    "train.steps=4",
}
SIZES = {"train": 60, "val": 9, "test": 11}
WORDS = ("good", "fine", "bad", "poor", "film", "plot")


def _picture(path, shade, random):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = random.integers(0, 100, (8, 8, 3), np.uint8) + np.uint8(150 * shade)
    Image.fromarray(pixels).save(path)


def _rows(name, split, folder, random):
    count = SIZES[split]
    if name in ("mine", "numbers"):
        for x, y in random.normal(size=(count, 2)).round(3).tolist():
            yield {"x": x, "y": y, "label": "=in" if x > y else "out"}
    elif name == "text":
        for number in range(count):
            yield {"text": " ".join(random.choice(WORDS, 3)), "label": f"c{number % 3}"}
    elif name == "translation":
        for en, qaa in pairs(count, len(split)):
            yield {"en": en, "qaa": qaa}
    elif name == "vqa":
        for number in range(count):
            _picture(folder / (file := f"media/{split}{number}.png"), number % 2, random)
            yield {"video": file, "question": "How is it?", "answer": ("dark", "light")[number % 2]}
    else:
        first, end = {"train": (0, 6), "val": (6, 7), "test": (7, 8)}[split]
        for user, turn in np.ndindex(11, end - first):
            item = f"i{(3 * user + first + turn) % 17}"
            yield {"user": f"u{user}", "item": item, "rating": 1 + (user + turn) % 5}


def write_data(name, folder):
    """The same each time: a train, a val and a test."""
    folder, random = Path(folder), np.random.default_rng(0)
    folder.mkdir()
    for split, count in SIZES.items():
        if name == "images":
            for n in range(count):
                _picture(folder / f"{split}/{('dark', 'light')[n % 2]}/{n}.png", n % 2, random)
        else:
            write_lines(folder / f"{split}.jsonl", _rows(name, split, folder, random))
    return folder


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@cache
def trained(name):
    """Return the run's summary. It stays in the folder of the first test that asks for it."""
    place = Path(os.environ["TEST_OUTPUT"]) / f"secret-{name}"
    place.mkdir()
    if name == "mine":
        raytrain(f"new {place}/mine")
    settings = SETTINGS[name].replace("mine.py", f"{place}/mine.py")
    summary = raytrain(
        f"submit {settings} data.path={write_data(name, place / 'data')} train.threads=1 "
        f"train.eval_batch_size=2 --name {name} --json",
        RAYTRAIN_HOME=place / "home",
    ).json
    shutil.rmtree(place / "data"), shutil.rmtree(place / "home/cache")
    (place / "mine.py").unlink(missing_ok=True)
    return summary


def run(name):
    return trained(name)["path"]


def asked(name):
    """Write eleven inputs. Returns their file or folder, and the same as requests."""
    folder = write_data(name, f"{name}-data")
    if name == "images":
        files = sorted((folder / "test").glob("*/*"))
        return folder / "test", [{"image": file.read_bytes()} for file in files]
    rows = read_lines((folder / "test.jsonl").read_text())
    if name == "translation":
        rows = [{"text": row["en"]} for row in rows[:-1]] + [{"text": ""}]
    elif name == "sasrec":
        rows = [
            {"history": [row["item"], "i1"]} if n % 2 else {"user": row["user"]}
            for n, row in enumerate(rows)
        ]
    rows = [
        {k: v for k, v in row.items() if k not in ("label", "answer", "item", "rating")}
        for row in rows
    ]
    file = write_lines(folder / "asked.json", rows)
    if name == "vqa":
        rows = [row | {"video": (folder / row["video"]).read_bytes()} for row in rows]
    return file, rows


def verdicts(answers):
    """Leave out where a file has each input, which a request cannot tell."""
    return [{k: v for k, v in each.items() if k not in ("input", "video")} for each in answers]
