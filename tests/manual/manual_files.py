"""Tiny files under the names that the manual's commands use."""

import struct
from pathlib import Path

import av
import numpy as np
from model_zoo import write_gpt2
from PIL import Image
from shard_kit import write_set

from raytrain.data import hub
from raytrain.tasks.translation.sample import pairs

WORDS = ("good", "fine", "bad", "poor", "film", "plot")


def lines(path, rows):
    path.write_text("".join(f"{row}\n" for row in rows))


def clip(path, shade=0):
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", 10, width=16, height=16)
        for number in range(6):
            pixels = np.full((16, 16, 3), (shade, 40 * number, 0), np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())


def questions(path):
    Path("clips").mkdir()
    for n in range(10):
        clip(f"clips/{n}.mp4", 25 * n)
    rows = [f"clips/{n}.mp4,What is the dog holding?,a {('ball', 'toy')[n % 2]}" for n in range(10)]
    lines(path, ["video,question,answer", *rows])


def ratings(path, turns=range(12)):
    """Ids are like MovieLens's: users from 1, and items up to 200."""
    rows = [
        f"{user},{1 + (7 * user + 17 * turn) % 200},{1 + (user + turn) % 5},2024-01-{1 + turn:02}"
        for user in range(1, 61)
        for turn in turns
    ]
    lines(path, ["user,item,rating,time", *rows])


def multi30k(path):
    path.mkdir()
    for split, count in {"train": 60, "val": 4, "test_2016_flickr": 4}.items():
        sides = zip(*pairs(count, len(split)), strict=True)
        for language, side in zip(("en", "de"), sides, strict=True):
            lines(path / f"{split}.{language}", side)


def fashion_mnist(path):
    path.mkdir()
    for split, count in {"train": 400, "t10k": 20}.items():
        pixels = np.random.default_rng(count).bytes(count * 64)
        images = struct.pack(">4I", 2051, count, 8, 8) + pixels
        labels = struct.pack(">2I", 2049, count) + bytes(n % 10 for n in range(count))
        (path / f"{split}-images-idx3-ubyte").write_bytes(images)
        (path / f"{split}-labels-idx1-ubyte").write_bytes(labels)


def reviews(path):
    words = np.random.default_rng(0).choice(WORDS, (200, 2))
    rows = [f"{' '.join(row)},{'liked' if row[0] in WORDS[:3] else 'disliked'}" for row in words]
    lines(path, ["text,label", *rows])


def flats(path):
    prices = [("harbour", 20), ("old town", 15), ("suburb", 9)] * 20
    flats = zip(np.random.default_rng(0).integers(30, 120, 60), prices, strict=True)
    rows = [f"{area},{name},{area * price}" for area, (name, price) in flats]
    lines(path, ["area,district,rent", *rows])


def photos(path):
    for split, count in {"train": 12, "val": 2, "test": 3}.items():
        for name, colour in {"cat": "red", "dog": "blue"}.items():
            (path / split / name).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (9, 9), colour).rotate(count * number).save(
                    path / split / name / f"{number}.png"
                )


def bert(path):
    """raytrain takes a folder before the hub's model of that name."""
    library = hub.transformers()
    words = [
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[UNK]",
        "[MASK]",
        "what",
        "is",
        "the",
        "dog",
        "holding",
        "?",
    ]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = library.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    library.BertModel(config).save_pretrained(path)
    library.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(path)


def resnet(path):
    library = hub.transformers()
    config = library.ResNetConfig(embedding_size=4, hidden_sizes=[6], depths=[1])
    library.ResNetModel(config).save_pretrained(path)
    (path / "preprocessor_config.json").write_text('{"image_mean": 0.45, "image_std": 0.225}')


WRITERS = {
    "questions.csv": questions,
    "clip.mp4": clip,
    "google-bert/bert-base-uncased": bert,
    "microsoft/resnet-50": resnet,
    "distilbert/distilgpt2": write_gpt2,
    "stories.txt": lambda path: lines(path, [source for source, _ in pairs(30, 0)]),
    "ratings.csv": ratings,
    "new-ratings.csv": lambda path: ratings(path, range(12, 14)),
    "users.txt": lambda path: lines(path, [1, 7]),
    "multi30k": multi30k,
    "sentences.txt": lambda path: lines(path, [source for source, _ in pairs(2, 0)]),
    "fashion-mnist": fashion_mnist,
    "reviews.csv": reviews,
    "new-reviews.csv": lambda path: lines(path, ["text", "good film", "poor plot"]),
    "flats.csv": flats,
    "photos": photos,
    "points": write_set,
    "photo.jpg": lambda path: Image.new("RGB", (40, 30), "red").save(path),
}


def provide(names):
    """Write the files that have one of these names, unless they are there."""
    for name in names:
        if name in WRITERS and not Path(name).exists():
            WRITERS[name](Path(name))
