"""The test report: a table of predictions, and a picture of examples."""

import textwrap
from itertools import cycle
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from raytrain.data.images import png

from .data.dataset import Questions
from .metrics import accuracies, answers

EXAMPLES, FRAMES, CELL, GAP, CAPTION = 8, 5, 120, 8, 520
INK, RIGHT, WRONG = "#202020", "#13733a", "#b3261e"


def prediction_table(data: Questions, predictions: pa.Table) -> pa.Table:
    shown = ["media", "question", *(["choices"] if data.vocabulary.head == "choice" else [])]
    columns = data.table.select([*shown, "type", "answer"]).to_pydict()
    columns["prediction"] = answers(data, predictions)
    scores = accuracies(data, columns["prediction"])
    columns["correct"] = [score > 0.5 for score in scores]
    if "answers" in data.table.column_names:
        columns |= {"answers": data.table["answers"].to_pylist(), "accuracy": scores}
    name, source = ("count", "output") if data.vocabulary.head == "count" else ("confidence",) * 2
    columns[name] = [round(value, 4) for value in predictions[source].to_pylist()]
    return pa.table(columns)


def _choose(rows: list[dict[str, Any]]) -> list[int]:
    """Take right and wrong answers of each type in turn, from different videos while they last."""
    groups: dict[tuple[str, bool], list[int]] = {}
    for number, row in enumerate(rows):
        groups.setdefault((row["type"], not row["correct"]), []).append(number)
    chosen: list[int] = []
    turns = cycle(groups[key] for key in sorted(groups))
    while len(chosen) < min(EXAMPLES, len(rows)):
        if group := next(turns):
            shown = {rows[number]["media"] for number in chosen}
            chosen.append(next((n for n in group if rows[n]["media"] not in shown), group[0]))
            group.remove(chosen[-1])
    return chosen


def example_picture(data: Questions, table: pa.Table) -> bytes:
    """Draw some questions beside the frames that the model saw. Returns a PNG."""
    rows = table.to_pylist()
    chosen = _choose(rows)
    pixels = data.clips(np.array(chosen))
    pixels = pixels.reshape(len(chosen), -1, *pixels.shape[3:])
    shown = np.linspace(0, pixels.shape[1] - 1, min(FRAMES, pixels.shape[1])).round().astype(int)
    left, top = GAP + len(shown) * (CELL + GAP), 46
    picture = Image.new("RGB", (left + CAPTION, top + len(chosen) * (CELL + GAP)), "white")
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(22)
    title = "Test examples, right and wrong" + (" (synthetic data)" if data.synthetic else "")
    canvas.text((GAP, 10), title, INK, font)
    for line, number in enumerate(chosen):
        y, row = top + line * (CELL + GAP), rows[number]
        for column, frame in enumerate(pixels[line, shown]):
            picture.paste(
                Image.fromarray(frame).resize((CELL, CELL)), (GAP + column * (CELL + GAP), y)
            )
        question = textwrap.wrap(row["question"], 44, max_lines=3, placeholder=" ...")
        result = f"Model: {row['prediction'][:32]} ({'right' if row['correct'] else 'wrong'})"
        texts = [*((text, INK) for text in question), (f"Answer: {row['answer'][:40]}", INK)]
        for place, (text, ink) in enumerate([*texts, (result, RIGHT if row["correct"] else WRONG)]):
            canvas.text((left + GAP, y + 24 * place), text, ink, font)
    return png(picture)
