"""The test predictions as a person would look at them: a table and a picture."""

import io
import textwrap
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from .data import Questions
from .metrics import answers

EXAMPLES, FRAMES, CELL, GAP, CAPTION = 8, 6, 112, 8, 440
INK, RIGHT, WRONG = "#202020", "#13733a", "#b3261e"


def prediction_table(data: Questions, predictions: pa.Table) -> pa.Table:
    shown = ["media", "question", *(["choices"] if data.vocabulary.head == "choice" else [])]
    columns = data.table.select([*shown, "type", "answer"]).to_pydict()
    columns["prediction"] = answers(data, predictions)
    columns["correct"] = [
        a == b for a, b in zip(columns["answer"], columns["prediction"], strict=True)
    ]
    name, source = ("count", "output") if data.vocabulary.head == "count" else ("confidence",) * 2
    columns[name] = [round(value, 4) for value in predictions[source].to_pylist()]
    return pa.table(columns)


def _choose(rows: list[dict[str, Any]]) -> list[int]:
    """Take right and wrong answers of each type in turn, from different videos while they last."""
    groups: dict[tuple[bool, str], list[int]] = {}
    for number, row in enumerate(rows):
        groups.setdefault((not row["correct"], row["type"]), []).append(number)
    turns = zip_longest(*(groups[key] for key in sorted(groups, key=lambda key: key[::-1])))
    order = [number for turn in turns for number in turn if number is not None]
    firsts = {rows[number]["media"]: number for number in reversed(order)}
    return sorted(order, key=lambda number: firsts[rows[number]["media"]] != number)[:EXAMPLES]


def example_picture(data: Questions, table: pa.Table) -> bytes:
    """Draw some questions beside the frames that the model saw. Returns a PNG."""
    rows = table.to_pylist()
    chosen = _choose(rows)
    pixels = data.clips(np.array(chosen))
    pixels = pixels.reshape(len(chosen), -1, *pixels.shape[3:])
    shown = np.linspace(0, pixels.shape[1] - 1, min(FRAMES, pixels.shape[1])).round().astype(int)
    left, top = GAP + len(shown) * (CELL + GAP), 40
    picture = Image.new("RGB", (left + CAPTION, top + len(chosen) * (CELL + GAP)), "white")
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(17)
    title = "Test examples, right and wrong" + (" (synthetic data)" if data.synthetic else "")
    canvas.text((GAP, 10), title, INK, font)
    for line, number in enumerate(chosen):
        y, row = top + line * (CELL + GAP), rows[number]
        for column, frame in enumerate(pixels[line, shown]):
            picture.paste(
                Image.fromarray(frame).resize((CELL, CELL)), (GAP + column * (CELL + GAP), y)
            )
        question = textwrap.wrap(row["question"], 48, max_lines=3, placeholder=" ...")
        verdict = f"Model: {row['prediction'][:32]} ({'right' if row['correct'] else 'wrong'})"
        texts = [*((text, INK) for text in question), (f"Answer: {row['answer'][:40]}", INK)]
        for place, (text, ink) in enumerate(
            [*texts, (verdict, RIGHT if row["correct"] else WRONG)]
        ):
            canvas.text((left + GAP, y + 22 * place), text, ink, font)
    picture.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
