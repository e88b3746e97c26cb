"""Streaming a corpus's text into Arrow, once, and counting what cannot be used."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data.text import UNDECODABLE, mended, undecodable
from raytrain.errors import UsageError
from raytrain.storage import cache, disk
from raytrain.task import OnProgress

from ..config import ParallelData
from .formats.part import Part
from .languages import SIDES
from .locate import Corpus

VERSION = 4
ROWS = 4096
OTHERS = "others"
"""The column of the references after the first, each after a tab."""
SCHEMA = pa.schema([(name, pa.large_string()) for name in (*SIDES, OTHERS)])
Keys = NDArray[np.uint64]


def clean(text: str) -> str:
    """Compose accents, and make every run of white space one blank."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\ufeff", "").strip("\u200b")
    return " ".join(text.replace("\0", "").split())


@dataclass
class ProblemCounts:
    """Pairs with a problem, by split and kind, and where the first of each is."""

    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)

    def add(self, split: str, kind: str, count: int = 1, place: str = "") -> None:
        if count:
            key = f"{split} {kind}"
            self.counts[key] = self.counts.get(key, 0) + count
            self.places.setdefault(key, place)

    def of(self, split: str) -> dict[str, int]:
        keys = (key.partition(" ") for key in self.counts)
        return {kind: self.counts[f"{own} {kind}"] for own, _, kind in keys if own == split}

    def told(self, split: str) -> str:
        places = {kind: self.places[f"{split} {kind}"] for kind in self.of(split)}
        return ", ".join(
            f"{count:,} {kind}" + (f" (first: {places[kind]})" if places[kind] else "")
            for kind, count in self.of(split).items()
        )


def _usable(part: Part, split: str, tally: ProblemCounts) -> Iterator[tuple[str, ...]]:
    """Yield each source, cleaned, with its references. Only the training split loses any."""
    rows, problems, cause = 0, Counter[str](), ""
    first: dict[str, int] = {}
    for number, source, target, flaw in part.pairs():
        rows += 1
        others: Sequence[str] = ()
        if isinstance(target, list):  # the first gives the loss, so an empty one goes last
            target, *others = sorted(map(clean, target), key=bool, reverse=True) or [""]
        source, target, kind = clean(source), clean(target), ""
        if flaw and flaw != UNDECODABLE:
            if split != "train":
                raise UsageError(
                    f"{part.files[0]}, {part.unit} {number}: {flaw.removesuffix('.')}."
                )
            kind, cause = "malformed", cause or flaw
        elif flaw or undecodable(source) or undecodable(target) or any(map(undecodable, others)):
            source, target, *others = map(mended, (source, target, *others))
            kind = "undecodable"
        elif not (source and target):
            kind = "empty"
        if kind:
            problems[kind] += 1
            first.setdefault(kind, number)
            if kind == "undecodable" and problems[kind] > max(1000, rows / 20):
                break
        if not kind or split != "train":
            yield source, target, *others
    where = {kind: f"{part.name}, {part.unit} {number}" for kind, number in first.items()}
    if problems["undecodable"] > max(2, rows / 20):
        raise UsageError(
            f"{where['undecodable']}: not valid text, like {problems['undecodable']:,} of "
            f"the first {rows:,} pairs. Save it as UTF-8, or name its encoding. For Excel's plain "
            "CSV in a Western language, that is data.encoding=cp1252."
        )
    if problems["malformed"] > max(2, rows / 20):
        raise UsageError(
            f"{where['malformed']}: not one source and one target, like {problems['malformed']:,} "
            f"of {rows:,} rows: {cause}"
        )
    for kind in first:
        tally.add(split, kind, problems[kind], where[kind])
    if rows == problems.total():
        why = tally.told(split) or "it is empty"
        raise UsageError(f"{' and '.join(map(str, part.files))}: no pair can be used: {why}.")


def _keys(texts: Sequence[str], seed: int) -> Keys:
    """Hash sentences, so that two which differ only in case are one."""
    salt = str(seed).encode()
    digests = (hashlib.blake2b(t.casefold().encode(), digest_size=8, salt=salt) for t in texts)
    return np.frombuffer(b"".join(each.digest() for each in digests), "<u8")


def _write(corpus: Corpus, seed: int, progress: OnProgress, folder: Path) -> None:
    tally, sizes, content = ProblemCounts(), {}, hashlib.sha256()
    # Files of plain lines are about as large as their cache. Others may hold much that is not read.
    lines = [
        file
        for own in corpus.parts.values()
        for part in own
        if len(part.files) > 1
        for file in part.files
    ]
    disk.require_room(
        folder.parent, sum(file.stat().st_size for file in set(lines)), "The corpus's cache"
    )
    by_part = [0] * len(corpus.parts.get("test", ()))

    def read(split: str, parts: Sequence[Part]) -> Iterator[tuple[str, ...]]:
        for number, part in enumerate(parts):
            for pair in _usable(part, split, tally):
                if split == "test":
                    by_part[number] += 1
                yield pair

    for split, parts in corpus.parts.items():
        pairs = read(split, parts)
        sizes[split] = 0
        content.update(f"\0{split}".encode())
        with (
            pa.ipc.new_file(str(folder / f"{split}.arrow"), SCHEMA) as writer,
            (folder / f"{split}.keys").open("wb") as keys,
        ):
            while rows := list(islice(pairs, ROWS)):
                sides = [[row[side] for row in rows] for side in (0, 1)]
                others = [
                    "".join(f"\t{each}" for each in row[2:]) if row[2:] else "" for row in rows
                ]
                writer.write_batch(pa.record_batch([*sides, others], schema=SCHEMA))
                keys.write(np.stack([_keys(side, seed) for side in sides], 1).tobytes())
                content.update("".join("\t".join(row) + "\n" for row in rows).encode())
                sizes[split] += len(rows)
                progress("Reading pairs", sum(sizes.values()), 0)
    facts: dict[str, object] = {
        "digest": content.hexdigest()[:16],
        "sizes": sizes,
        "tally": asdict(tally),
    }
    facts["test_parts"] = by_part
    facts["warnings"] = [w for own in corpus.parts.values() for p in own for w in p.warnings()]
    (folder / "text.json").write_text(json.dumps(facts))


class Text:
    """A corpus's cleaned pairs in the cache, by the split that their files belong to."""

    def __init__(
        self, corpus: Corpus, data: ParallelData, root: Path, progress: OnProgress
    ) -> None:
        parts = {
            split: [(cache.stamps(part.files), part.reading, part.languages) for part in own]
            for split, own in corpus.parts.items()
        }
        self.folder = cache.entry(
            root,
            "translation-text",
            (VERSION, parts, data.encoding, data.seed),
            lambda folder: _write(corpus, data.seed, progress, folder),
        )
        facts = json.loads((self.folder / "text.json").read_text())
        self.digest: str = facts["digest"]
        self.sizes: dict[str, int] = facts["sizes"]
        self.warnings: list[str] = facts["warnings"]
        by_part = iter(facts["test_parts"])
        self.test_sets = {name: sum(islice(by_part, n)) for name, n in corpus.test_sets.items()}
        """The pairs of each, if there are several."""
        self.tally = ProblemCounts(**facts["tally"])

    def keys(self, split: str) -> Keys:
        """Return [pairs, 2]: the hashes of source and target."""
        return np.fromfile(self.folder / f"{split}.keys", "<u8").reshape(-1, 2)

    def batches(
        self, split: str, wanted: NDArray[np.bool_], names: Sequence[str] = SIDES
    ) -> Iterator[tuple[list[str], ...]]:
        """Yield these columns of the wanted pairs, a few thousand at a time."""
        with pa.OSFile(str(self.folder / f"{split}.arrow")) as file:
            reader = pa.ipc.open_file(file)
            for number in range(reader.num_record_batches):
                if (own := wanted[number * ROWS : (number + 1) * ROWS]).any():
                    columns = reader.get_batch(number).select(list(names)).columns
                    places = np.flatnonzero(own).tolist()
                    sides = (column.to_pylist() for column in columns)
                    yield tuple([side[place] for place in places] for side in sides)
