"""Caching a corpus or new pairs: from files to a vocabulary and encoded splits."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.hub import locate as locate_model
from raytrain.data.hub import pin
from raytrain.data.splits import SPLITS
from raytrain.data.text import open_bytes
from raytrain.data.usage import Usage, some
from raytrain.errors import UsageError, quote
from raytrain.storage import cache
from raytrain.task import Assets, NewData, OnProgress, Prepared

from . import metrics, sample
from .config import PRESETS, ParallelData, TranslationConfig
from .data import checks
from .data.dataset import FACTS, Pairs, facts_in
from .data.encode import Writer
from .data.languages import SIDES, code, english_name, script
from .data.locate import Corpus, files_used, locate, locate_scored
from .data.splits import Splits, assign_splits
from .data.text import ProblemCounts, Text
from .data.vocabulary import FILE, SentencePiece, Vocabulary, train_pieces
from .models import pretrained

VERSION = 2
MAX_VOCABULARY_BYTES = 1 << 28
DECIDING = {"both_directions", "val", "test", "held_out", "seed", "max_length"}
"""With the text and the vocabulary, these settings decide what the encoded splits hold."""


def load_vocabulary(assets: Assets, config: TranslationConfig) -> Vocabulary:
    return (
        pretrained.HubVocabulary(assets, config)
        if config.model.pretrained
        else SentencePiece(assets[FILE])
    )


def stored_assets(folder: Path) -> Assets:
    """Return the vocabulary's files, from a prepared folder."""
    if name := facts_in(folder)["pretrained"]:
        return pretrained.assets_of(folder.with_name(name))
    return {FILE: (folder / FILE).read_bytes()}


def _subsample(text: Text, splits: Splits, most: int) -> Iterator[tuple[list[str], ...]]:
    """Yield about `most` training pairs, from all over the corpus."""
    members = splits.members["train"]
    total = sum(int(mask.sum()) for mask in members.values())
    for origin, mask in members.items():
        places = np.flatnonzero(mask)
        count = min(len(places), -(-most * len(places) // total))
        wanted = np.zeros_like(mask)
        wanted[places[np.arange(count) * len(places) // count]] = True
        del places
        yield from text.batches(origin, wanted)


def _supplied(path: Path) -> bytes:
    with open_bytes(path) as file:
        model = file.read(MAX_VOCABULARY_BYTES)
    try:
        if model:
            SentencePiece(model)
            return model
    except (RuntimeError, ValueError):
        pass
    raise UsageError(
        f"data.vocabulary: {path} is not a SentencePiece model. That is the .model file, "
        "and not the .vocab beside it."
    )


def _trained(text: Text, splits: Splits, data: ParallelData) -> bytes:
    def batches() -> Iterator[list[str]]:
        for sides in _subsample(text, splits, data.vocabulary_sample):
            yield [sentence for pair in zip(*sides, strict=True) for sentence in pair]

    return train_pieces(batches(), batches(), data.vocabulary_size)


def _write(writer: Writer, splits: Splits, folder: Path) -> dict[str, Any]:
    """Write the splits, and return the facts about them."""
    for split in SPLITS:
        if split in splits.members:
            writer.write(split, splits.members[split], folder)
    if not writer.sizes["train"]:
        raise UsageError(
            f"No training pair is left: {writer.tally.told('train')}. "
            f"data.max_length is {writer.limit} pieces."
        )
    writer.tally.add("train", "with a held-out target", splits.left_out)
    batches = list(_subsample(writer.text, splits, 1000))
    sides = [[text for batch in batches for text in batch[side]] for side in (0, 1)]
    return writer.facts() | {
        "digest": writer.content.hexdigest(),
        "pieces": writer.vocabulary.size,
        "scripts": list(map(script, sides)),
        "example": [side[len(side) // 2] for side in batches[len(batches) // 2]],
        "notes": splits.notes,
        "warnings": splits.warnings + checks.side_warnings(SIDES, sides),
    }


def _encoded(text: Text, config: TranslationConfig, root: Path, progress: OnProgress) -> Path:
    data, model = config.data, config.model
    fetched = (
        pretrained.fetch(model.name, root, progress, model.revision) if model.pretrained else None
    )
    supplied = _supplied(data.vocabulary) if data.vocabulary else None

    def build(folder: Path) -> None:
        splits = assign_splits(text, data)
        if fetched:
            assets = pretrained.assets_of(fetched)
        else:
            progress("Learning the vocabulary", 0, 0)
            assets = {FILE: supplied or _trained(text, splits, data)}
            (folder / FILE).write_bytes(assets[FILE])
        writer = Writer(text, load_vocabulary(assets, config), data.max_length, progress)
        facts = _write(writer, splits, folder)
        (folder / FACTS).write_text(json.dumps(facts | {"pretrained": fetched and fetched.name}))

    vocabulary: object = data.vocabulary_size, data.vocabulary_sample
    if fetched:
        vocabulary = fetched.name, model.prefix, model.codes, data.source, data.target
    elif data.vocabulary:
        vocabulary = cache.file_digest(data.vocabulary)
    key = (VERSION, text.digest, vocabulary, data.model_dump(include=DECIDING), text.test_sets)
    return cache.entry(root, "translation-pieces", key, build)


def _readings(corpus: Corpus, facts: dict[str, Any]) -> list[str]:
    """Tell how the tables are read, and how many references there are."""
    files: dict[str, list[str]] = {}
    for part in (part for parts in corpus.parts.values() for part in parts):
        if len(part.files) == 1:
            files.setdefault(part.reading, []).append(part.name)
    sets = ", ".join(f"{name} ({size:,})" for name, size in facts.get("test_sets", {}).items())
    return [
        *[f"Test sets, scored apart and together: {sets}."] * bool(sets),
        *(f"Read {some(names, 4)}: {how}" for how, names in files.items()),
        *(
            f"The {split} split has {count} references"
            + (", and the first is trained on." if split == "train" else f" (nrefs:{count}).")
            for split, count in facts["references"].items()
            if count > 1
        ),
    ]


def _notes(
    corpus: Corpus, usage: Usage, facts: dict[str, Any], config: TranslationConfig
) -> list[str]:
    data, (source, target) = config.data, corpus.languages
    way = f"{source} {'↔' if data.both_directions else '→'} {target}"
    if data.path is None:
        notes = [f"Data: the built-in synthetic sample, {way}, an invented language."]
    else:
        notes = [f"Data: {way}.", *usage.notes, *_readings(corpus, facts)]
    one, other = (quote(text, 70) for text in facts["example"])
    origin = config.model.name if config.model.pretrained else data.vocabulary
    pieces = f"from {origin}" if origin else "learned from the training split"
    if not origin and facts["pieces"] < data.vocabulary_size:
        pieces += ", which is too small for more"
    return [
        *notes,
        f"A pair: {source} {one}, {target} {other}",
        *facts["notes"],
        *(
            f"Papers score {english_name(language)} with score.tokenizer={tokenizer}."
            for tokenizer, language in metrics.MECAB.items()
            if config.score.tokenizer == "auto"
            and language in map(code, [target, source][: 1 + data.both_directions])
        ),
        f"Vocabulary: {facts['pieces']:,} pieces, {pieces}.",
    ]


def _warnings(tallies: list[ProblemCounts], facts: dict[str, Any], data: ParallelData) -> list[str]:
    warnings = list(facts["warnings"])
    for split in SPLITS:
        if facts["sizes"].get(split) and (told := [t.told(split) for t in tallies if t.of(split)]):
            fate = "Skipped training pairs" if split == "train" else f"Kept and scored in {split}"
            warnings.append(f"{fate}: {', '.join(told)}.")
            if "over-long" in tallies[1].of(split):
                warnings[-1] += f" Over-long is more than data.max_length={data.max_length} pieces"
                warnings[-1] += "." if split == "train" else ": a source is cut, a reference never."
    if facts["unknown"] > 0.01:
        warnings.append(
            f"{facts['unknown']:.0%} of the text's pieces are unknown to the vocabulary, and no "
            "translation can have them."
        )
    return warnings


def _reference_warnings(folder: Path, config: TranslationConfig) -> list[str]:
    """Look at the test's references in each direction, or else at the validation's."""
    data = config.data
    for split in (split for split in ("test", "val") if facts_in(folder)["sizes"].get(split)):
        table = Pairs(folder, split, False).table[: checks.LOOKED_AT]
        languages = [("target", data.target), ("source", data.source)][: 1 + data.both_directions]
        if warnings := [
            warning
            for side, language in languages
            for warning in checks.reference_warnings(
                table[side].to_pylist(), f"{split} split's {language}", config.score.tokenizer
            )
        ]:
            return warnings
    return []


def prepare(config: TranslationConfig, root: Path, progress: OnProgress) -> Prepared:
    data, model, revision = config.data, config.model, None
    if model.pretrained:
        model = model.model_copy(update={"name": locate_model("model.name", model.name, PRESETS)})
        if data.vocabulary:
            raise UsageError(f"data.vocabulary cannot be used: {model.name} has its own.")
        revision = pin("model.name", model.name, model.revision, root, pretrained.REMEDY)
    model = model.model_copy(update={"revision": revision})
    if data.path is None and {data.source, data.target} not in ({None}, set(sample.LANGUAGES)):
        raise UsageError(
            f"data.source={data.source} needs a data.path. The built-in sample has "
            f"{' and '.join(sample.LANGUAGES)}."
        )
    if data.path is None and data.source is None:
        data = data.model_copy(
            update=dict(zip(("source", "target"), sample.LANGUAGES, strict=True))
        )
    corpus = locate(data.path or sample.sample_file(root, data.sample_pairs, data.seed), data)
    source, target = corpus.languages
    data = data.model_copy(update={"source": source, "target": target})
    config = config.model_copy(update={"data": data, "model": model})

    text = Text(corpus, data, root, progress)
    folder = _encoded(text, config, root, progress)
    facts = facts_in(folder)
    tallies = [text.tally, ProblemCounts(**facts["tally"])]
    ways = metrics.directions(config, facts["scripts"])
    usage = files_used(corpus, data.path, data) if data.path else Usage([], [])
    warnings = usage.warnings + text.warnings + _warnings(tallies, facts, data)
    return Prepared(
        folder=folder,
        fingerprint=cache.digest(text.digest, facts["digest"]),
        examples={split: facts["sizes"].get(split, 0) * len(ways) for split in SPLITS},
        metrics=metrics.monitors(ways),
        assets=stored_assets(folder),
        skipped=sum(sum(each.of("train").values()) for each in tallies) * len(ways),
        synthetic=data.path is None,
        notes=_notes(corpus, usage, facts, config),
        warnings=warnings + _reference_warnings(folder, config),
        settings={
            **{"data.source": source, "data.target": target},
            **{"model.name": model.name, "model.revision": revision},
        },
        protocol=metrics.protocol(config, ways, facts["references"]),
    )


def prepare_new(
    config: TranslationConfig,
    path: Path,
    split: str,
    assets: Assets,
    root: Path,
    progress: OnProgress,
) -> NewData:
    """Cache other pairs for `raytrain evaluate`, in a run's own vocabulary."""
    data, corpus = config.data, locate_scored(path, split, config.data)
    text = Text(corpus, data, root, progress)

    def build(folder: Path) -> None:
        everything = np.ones(text.sizes["test"], bool)
        writer = Writer(text, load_vocabulary(assets, config), data.max_length, progress)
        writer.write("test", {"test": everything}, folder)
        sides = [side[:1000] for side in next(text.batches("test", everything))]
        warnings = checks.side_warnings(SIDES, sides)
        facts = writer.facts() | {"scripts": list(map(script, sides)), "warnings": warnings}
        (folder / FACTS).write_text(json.dumps(facts))

    marks = config.model.prefix, config.model.codes, data.source, data.target
    key = VERSION, text.digest, cache.asset_digests(assets), marks, data.max_length, text.test_sets
    folder = cache.entry(root, "translation-new", key, build)
    facts = facts_in(folder)
    ways = metrics.directions(config, facts["scripts"])
    usage = files_used(corpus, path, data, new=True)
    warnings = _warnings([text.tally, ProblemCounts(**facts["tally"])], facts, data)
    return NewData(
        folder,
        text.sizes["test"] * len(ways),
        notes=usage.notes + _readings(corpus, facts),
        warnings=usage.warnings + text.warnings + warnings + _reference_warnings(folder, config),
        protocol=metrics.protocol(config, ways, facts["references"]),
    )
