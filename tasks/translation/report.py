"""The test report: a table of translations, and the text files that sacreBLEU takes."""

from collections.abc import Mapping
from itertools import product

import pyarrow as pa

from .metrics import Direction, References, set_ranges, slug, streams


def files(
    ways: list[Direction],
    sources: list[str],
    references: References,
    hypotheses: list[str],
    sets: Mapping[str, int] = {},
) -> dict[str, bytes | pa.Table]:
    first, *others = streams(references)
    ranges = set_ranges(sets, len(ways), len(hypotheses))
    table = {
        **({"set": [name for name, own in ranges.items() for _ in own]} if sets else {}),
        "to": [way.target for way in ways] * (len(hypotheses) // len(ways)),
        "source": sources,
        "reference": first,
        **{f"reference_{number}": each for number, each in enumerate(others, 2)},
        "hypothesis": hypotheses,
    }
    reports: dict[str, bytes | pa.Table] = {"predictions": pa.table(table)}
    for (part, within), (number, way) in product(ranges.items(), enumerate(ways)):
        own = slice(within.start + number, within.stop, len(ways))
        first, *others = streams(references[own])
        texts = {"hypotheses": hypotheses[own], "references": first}
        texts |= {f"references{count}": each for count, each in enumerate(others, 2)}
        for name, lines in texts.items():
            text = "".join(f"{line}\n" for line in lines)
            reports[".".join(filter(None, (name, part, slug(way.target), "txt")))] = text.encode()
    return reports
