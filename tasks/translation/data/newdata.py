"""Caching other pairs for `raytrain evaluate`, in a run's own vocabulary."""

import json
from itertools import islice
from pathlib import Path

import numpy as np

from raytrain.storage import cache
from raytrain.task import Assets, NewData, OnProgress

from .. import metrics
from ..config import TranslationConfig
from ..prepare import VERSION, data_warnings, load_vocabulary
from .dataset import FACTS, facts_in
from .encode import Writer
from .languages import script
from .locate import locate_scored
from .text import Tally, Text


def prepare_new(
    config: TranslationConfig,
    path: Path,
    split: str,
    assets: Assets,
    root: Path,
    progress: OnProgress,
) -> NewData:
    data, corpus = config.data, locate_scored(path, split, config.data)
    text = Text(corpus, data, root, progress)

    def build(folder: Path) -> None:
        everything = np.ones(text.sizes["test"], bool)
        writer = Writer(text, load_vocabulary(assets, config), data.max_length, progress)
        writer.write("test", {"test": everything}, folder)
        scripts = [script(islice(side, 1000)) for side in next(text.batches("test", everything))]
        facts = writer.facts() | {"scripts": scripts, "warnings": []}
        (folder / FACTS).write_text(json.dumps(facts))

    marks = config.model.prefix, config.model.codes, data.source, data.target
    key = VERSION, text.digest, cache.asset_digests(assets), marks, data.max_length
    folder = cache.entry(root, "translation-new", key, build)
    facts = facts_in(folder)
    ways = metrics.directions(config, facts["scripts"])
    return NewData(
        folder,
        text.sizes["test"] * len(ways),
        notes=[f"Data: {part.name}, {part.reading}." for part in corpus.parts["test"]],
        warnings=data_warnings([text.tally, Tally(**facts["tally"])], facts, data),
        protocol=metrics.protocol(config, ways),
    )
