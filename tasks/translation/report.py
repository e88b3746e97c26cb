"""The test report: a table of translations, and the text files that sacreBLEU takes."""

import pyarrow as pa

from .metrics import Direction, slug


def files(
    ways: list[Direction], sources: list[str], references: list[str], hypotheses: list[str]
) -> dict[str, bytes | pa.Table]:
    table = {
        "to": [way.target for way in ways] * (len(hypotheses) // len(ways)),
        "source": sources,
        "reference": references,
        "hypothesis": hypotheses,
    }
    reports: dict[str, bytes | pa.Table] = {"predictions": pa.table(table)}
    for number, way in enumerate(ways):
        for name, lines in (("hypotheses", hypotheses), ("references", references)):
            text = "".join(f"{line}\n" for line in lines[number :: len(ways)])
            reports[f"{name}.{slug(way.target)}.txt"] = text.encode()
    return reports
