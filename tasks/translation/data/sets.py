"""Grouping files into sets of pairs: aligned files, or a table's shards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from raytrain.data.files import set_name
from raytrain.data.folders import is_table
from raytrain.errors import UsageError

from ..config import ParallelData
from .formats.aligned import aligned
from .formats.detect import format_of, open_table
from .formats.part import Part, known_languages, languages_of, one_of, require_sides
from .languages import SIDES, code, matching, pairs_in
from .names import Side, side_of


@dataclass
class PairSet:
    files: list[Path] = field(default_factory=list)
    parts: list[Callable[[], Part]] = field(default_factory=list)
    """A part is opened only if it is used."""
    aligned: bool = False
    backward: bool = False
    """Whether it was made for the other direction, so that its sources are translations."""
    several: bool = False
    """Whether it has several references."""
    lack: str = ""
    """Why it cannot be read: one of its languages has no file."""


Sets = dict[str, PairSet]
"""By name."""


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def holds_pairs(file: Path) -> bool:
    """Whether one file may have both languages."""
    if _suffix(file) == ".xml":
        return format_of(file) in ("TMX", "WMT")
    left_by_map = file.name.startswith("cache-") and file.suffix == ".arrow"  # Hugging Face's
    return (is_table(file) or _suffix(file) == ".tmx") and not left_by_map


def as_side(file: Path, root: Path, data: ParallelData) -> Side | None:
    if _suffix(file) == ".xml":
        return side_of(file, root, data) if format_of(file) == "segments" else None
    named_table = (is_table(file) or _suffix(file) == ".tmx") and ".txt" not in file.name.lower()
    return None if named_table else side_of(file, root, data)


def _in_language(group: Sequence[Side], wanted: str, role: str) -> dict[str, Side]:
    """Return a set's files in one language, by label. Of two forms of a file, the first counts."""
    group = [s for s in group if matching(wanted, [s.language])]
    group = [side for side in group if not side.implied] or group
    language = group and one_of(wanted, [side.language for side in group], group[0].file.parent)
    group = [side for side in group if side.language == language]
    group = [side for side in group if side.role in ("", role)] or group
    return dict(sorted({side.label: side for side in reversed(group)}.items()))


def _is_backward(name: str, sides: Sequence[str]) -> bool:
    return pairs_in(name)[:1] == [(code(sides[1]), code(sides[0]))]


def _aligned(group: Sequence[Side], sides: tuple[str, str], data: ParallelData) -> PairSet | None:
    sources, targets = map(partial(_in_language, group), sides, SIDES)
    if not (sources and targets):
        if len({side.language for side in group}) > 1 or not (lone := sources or targets):
            return None  # of another pair of languages
        file, other = next(iter(lone.values())).file, sides[bool(sources)]
        return PairSet([file], aligned=True, lack=f"{file} has no file in {other} beside it.")
    first = next(iter(sources.values()))
    if len(sources) > 1 and sources.keys() == targets.keys():  # shards
        groups = [[sources[label].file, targets[label].file] for label in sources]
    else:
        groups = [[first.file, *(side.file for side in targets.values())]]
    languages = languages_of(sides, data)
    return PairSet(
        [file for files in groups for file in files],
        [partial(aligned, a, b, languages, data.encoding, more) for a, b, *more in groups],
        aligned=True,
        backward=first.role == "target" or _is_backward(first.stem, sides),
        several=len(groups[0]) > 2,
    )


def _sides(found: Sequence[Side], root: Path, data: ParallelData) -> tuple[str, str]:
    names = sorted({side.language for side in found})
    if data.source and data.target:
        if not (matching(data.source, names) and matching(data.target, names)):
            require_sides(names, data, root)
        return data.source, data.target
    if not all(matching(side, names) for side in SIDES):
        first, second, *_ = [*known_languages(names), *names]
        raise UsageError(
            f"{root} has text in {', '.join(names)}. Say what to translate, like "
            f"data.source={first} data.target={second}."
        )
    return SIDES


def _aligned_sets(found: Sequence[Side], root: Path, data: ParallelData, named: bool) -> Sets:
    groups: dict[str, list[Side]] = defaultdict(list)
    for side in found:
        groups[side.stem].append(side)

    def paired(group: Iterable[Side]) -> bool:
        return len({side.language for side in group}) > 1

    for stem, group in list(groups.items()):  # test.en.src belongs with test.de.ref0
        suffix = f".{group[0].language}"
        if group[0].implied and stem.endswith(suffix) and not paired(group):
            groups[stem.removesuffix(suffix)] += groups.pop(stem)
    if not any(map(paired, groups.values())):
        if named and len(found) == 2 and paired(found) and not pairs_in(found[0].language):
            groups = {found[0].stem: list(found)}  # two files that a setting puts together
        elif not named or any(holds_pairs(side.file) for side in found) or not data.source:
            return {}
    sides = _sides(found, root, data) if paired(found) else (data.source or "", data.target or "")
    stems = groups if named else sorted(groups)
    return {stem: each for stem in stems if (each := _aligned(groups[stem], sides, data))}


def _table_sets(files: Sequence[Path], root: Path, data: ParallelData) -> Sets:
    sets: Sets = defaultdict(PairSet)
    for file in files:
        if file.suffix != ".gz" or file.with_suffix("") not in files:  # not unpacked beside itself
            whole = file.with_name(set_name(file) or file.name)
            name = str(whole.relative_to(root) if whole.is_relative_to(root) else whole)
            sets[name].files.append(file)
            sets[name].parts.append(partial(open_table, file, data))
            sets[name].backward = _is_backward(name, (data.source or "", data.target or ""))
    return dict(sets)


def _of_the_languages(sets: Sets, data: ParallelData) -> Sets:
    """Beside `train.de-en.tsv`, leave out `train.fr-en.tsv`."""
    wanted = {code(name or "") or "" for name in (data.source, data.target)}
    ours = {name for name in sets if wanted in map(set, pairs_in(name))}
    return {n: each for n, each in sets.items() if not ours or n in ours or not pairs_in(n)}


def sets_among(files: Sequence[Path], root: Path, data: ParallelData, named: bool = False) -> Sets:
    """Files that a setting has `named` keep their order, and may be tables of any name."""
    found = [side for file in files if (side := as_side(file, root, data))]
    sets = _aligned_sets(found, root, data, named)
    sets = {n: s for n, s in sets.items() if not (s.lack and named and holds_pairs(s.files[0]))}
    taken = {side.file for side in found if not pairs_in(side.language)} if sets else set()
    taken.update(file for each in sets.values() for file in each.files)
    rest = [file for file in files if file not in taken and (named or holds_pairs(file))]
    tables = _table_sets(rest, root, data)
    return sets | (tables if named else _of_the_languages(tables, data))
