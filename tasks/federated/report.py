"""The test report: a table of predictions, and a plot of each client's labels."""

import colorsys
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from raytrain.data.images import png

from .data.dataset import Examples
from .data.partition import Clients

WIDTH, HEIGHT, SIZES, LEFT, TOP, LEGEND, LINE = 1000, 360, 80, 110, 50, 240, 24
NAMED = 20
"""Classes in the legend."""
INK = "#202020"


def prediction_table(data: Examples, predictions: pa.Table) -> pa.Table:
    predicted = [data.schema.classes[each] for each in predictions["output"].to_pylist()]
    labels = data.names["label"][: len(predicted)]
    columns = {
        "example": data.names["origin"][: len(predicted)],
        "label": labels,
        "prediction": predicted,
        "correct": [a == b for a, b in zip(labels, predicted, strict=True)],
        "loss": predictions["loss"],
    }
    return pa.table(columns)


def _colour(label: int) -> tuple[int, int, int]:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    shade = ((0.75, 0.85), (0.4, 0.95), (0.85, 0.55))[label % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.58 + label * 0.618) % 1, *shade)
    return round(255 * red), round(255 * green), round(255 * blue)


def _draw_bars(canvas: ImageDraw.ImageDraw, clients: Clients, classes: int) -> float:
    """Draw a bar of labels and one of size for each client. Returns the size at the top."""
    bars = min(len(clients), WIDTH)
    client, label, share = clients.mix
    bar_of = np.arange(len(clients)) * bars // len(clients)
    counts = np.zeros((bars, classes))
    np.add.at(counts, (bar_of[client], label), share * clients.sizes[client])
    sizes = counts.sum(1) / np.bincount(bar_of)
    gap, floor = 2 if bars <= 125 else 1, TOP + HEIGHT + LINE + SIZES
    for bar, row in enumerate(counts):
        left, right = LEFT + bar * WIDTH // bars, LEFT + (bar + 1) * WIDTH // bars - gap
        edges = TOP + np.append(0, row.cumsum()) / row.sum() * HEIGHT
        for each in np.flatnonzero(row).tolist():
            canvas.rectangle((left, edges[each], right, edges[each + 1]), _colour(each))
        canvas.rectangle((left, floor - sizes[bar] / sizes.max() * SIZES, right, floor), "#808080")
    return float(sizes.max())


def label_picture(clients: Clients, classes: Sequence[str], synthetic: bool) -> bytes:
    """Return a PNG with a bar for each client, or for neighbours where there are too many."""
    floor = TOP + HEIGHT + LINE + SIZES
    picture = Image.new("RGB", (LEFT + WIDTH + LEGEND, floor + 2 * LINE + 8), "white")
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(17)
    title = f"Training labels of {len(clients):,} clients" + " (synthetic data)" * synthetic
    if len(clients) > WIDTH:
        title += f", about {len(clients) / WIDTH:,.0f} to a bar"
    canvas.text((LEFT, 12), title, INK, ImageFont.load_default(22))
    largest = _draw_bars(canvas, clients, len(classes))
    sides = {TOP + HEIGHT // 2: "share", floor - SIZES: f"{largest:,.0f}", floor: "0"}
    for height, text in (sides | {floor - SIZES // 2: "examples"}).items():
        canvas.text((LEFT - 10, height), text, INK, font, "rm")
    canvas.text((LEFT, floor + 10), f"client {clients.numbers[0]}", INK, font)
    canvas.text((LEFT + WIDTH, floor + 10), f"client {clients.numbers[-1]}", INK, font, "ra")
    left = LEFT + WIDTH + 20
    for label, name in enumerate(classes[:NAMED]):
        top = TOP + label * LINE
        canvas.rectangle((left, top, left + 16, top + 16), _colour(label))
        canvas.text((left + 24, top - 2), " ".join(name.split())[:20], INK, font)
    if len(classes) > NAMED:
        canvas.text((left, TOP + NAMED * LINE), f"and {len(classes) - NAMED:,} more", INK, font)
    return png(picture)
