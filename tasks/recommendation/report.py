"""The test report: each user's held-out items beside what the model recommends."""

from typing import Any

import pyarrow as pa

from . import metrics
from .data.dataset import Examples
from .evaluation.evaluate import ranked_items

REPORTED = 10_000
"""Test examples in the table of predictions."""
SHOWN = 20
"""Items in one cell of that table."""


def prediction_table(data: Examples, predictions: pa.Table) -> pa.Table:
    catalogue, predictions = data.catalogue, predictions[:REPORTED]
    ranges, ids = data.ranges.take(slice(len(predictions))), catalogue.item_ids

    def names(items: Any) -> str:
        shown = ", ".join([ids[item] for item in items[:SHOWN].tolist() if item >= 0])
        return f"{shown}, …" if len(items) > SHOWN else shown

    table: dict[str, Any] = {
        "user": [catalogue.user_ids[user] for user in ranges.user],
        "held_out": [names(catalogue.item[a:b]) for a, b in zip(*ranges[1:], strict=True)],
    }
    if catalogue.label is not None:
        table |= {"label": catalogue.label[ranges.first], "estimate": predictions["estimate"]}
    else:
        lists = ranked_items(predictions)
        table["recommended"] = list(map(names, lists))
        table["hits"] = metrics.hits(lists, data.relevant(ranges)).sum(1)
    return pa.table(table)
