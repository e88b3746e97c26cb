"""The test report: a table of translations, and the text files that sacreBLEU takes."""

import pyarrow as pa

from .metrics import Direction, References, slug, streams


def files(
    ways: list[Direction], sources: list[str], references: References, hypotheses: list[str]
) -> dict[str, bytes | pa.Table]:
    first, *others = streams(references)
    table = {
        "to": [way.target for way in ways] * (len(hypotheses) // len(ways)),
        "source": sources,
        "reference": first,
        **{f"reference_{number}": each for number, each in enumerate(others, 2)},
        "hypothesis": hypotheses,
    }
    reports: dict[str, bytes | pa.Table] = {"predictions": pa.table(table)}
    for number, way in enumerate(ways):
        own = slice(number, None, len(ways))
        first, *others = streams(references[own])
        texts = {"hypotheses": hypotheses[own], "references": first}
        texts |= {f"references{count}": each for count, each in enumerate(others, 2)}
        for name, lines in texts.items():
            text = "".join(f"{line}\n" for line in lines)
            reports[f"{name}.{slug(way.target)}.txt"] = text.encode()
    return reports
