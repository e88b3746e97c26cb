"""Reading parallel text, holding out splits, and the vocabulary."""

import csv
import gzip
import io
import json
import unicodedata
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
from harness import shared

from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.tasks.translation import sample
from raytrain.tasks.translation.data import text
from raytrain.tasks.translation.data.locate import locate
from raytrain.tasks.translation.data.vocabulary import FILE, SentencePiece

PAIRS = [
    ('"Stop," he said.', "„Halt“, sagte er."),
    ("A man, a plan; a canal.", "Ein Mann, ein Plan; ein Kanal."),
    ('"All in quotes."', '"Ganz in Anführungszeichen."'),
    ("Tom & Jerry <3", "Tom & Jerry <3"),
    ("No", "Nein"),
    ("#1 is 007", "#1 ist 007"),
    *((f"Sentence number {n}.", f"Satz Nummer {n}.") for n in range(6)),
]
EN_DE = {"data.source": "en", "data.target": "de"}


def task_for(path, **settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return registry.configure({"task": "translation", "data.path": path, **dotted})


def read(path, **settings):
    data = task_for(path, **settings).config.data
    corpus = locate(data.path, data)
    return {
        split: [pair for part in parts for pair in text._usable(part, split, text.ProblemCounts())]
        for split, parts in corpus.parts.items()
    }


def prepare(path, cache="cache", **settings):
    task = task_for(path, **settings)
    prepared = task.prepare(Path(cache).resolve(), lambda *progress: None)
    return task_for(path, **{**settings, **prepared.settings}), prepared


def contents(task, prepared, split):
    """A prepared split's examples as text, through the batches that a model gets."""
    data, pieces = task.open(prepared.folder, split), SentencePiece(prepared.assets[FILE])
    batch = data.batch(np.arange(len(data)), None)
    sources = [
        row[:length].tolist() for row, length in zip(batch.source, batch.lengths, strict=True)
    ]
    ends = (batch.labels == pieces.marks.end).nonzero()[:, 0] + 1
    targets = [each[:-1].tolist() for each in batch.labels.tensor_split(ends[:-1])]
    return list(zip(pieces.decode(sources), pieces.decode(targets), strict=True))


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


def aligned(pattern, pairs=PAIRS, languages=("en", "de")):
    for side, language in enumerate(languages):
        write(pattern.format(language), "".join(pair[side] + "\n" for pair in pairs))


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, row_group_size=5)
    return file.getvalue()


RAW = "".join(f"{en}\t{de}\n" for en, de in PAIRS)
HEADED = [("en", "de"), *PAIRS]
RECORDS = [{"en": en, "de": de} for en, de in PAIRS]
NESTED = [{"id": str(n), "translation": {"de": de, "en": en}} for n, (en, de) in enumerate(PAIRS)]
UNITS = "".join(
    f'<tu><prop type="x">y</prop><tuv xml:lang="de-DE"><seg>{escape(de)}</seg></tuv>'
    f'<tuv xml:lang="EN-us"><seg><bpt i="1">&lt;b&gt;</bpt><hi>{escape(en)}</hi></seg></tuv></tu>'
    for en, de in PAIRS
)
TMX = (
    '<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n'
    f'<tmx version="1.4"><header srclang="en-US"/><body>{UNITS}</body></tmx>'
)
FORMS = {
    "raw.tsv": RAW,
    "raw.txt.gz": RAW,
    "windows.tsv": "\ufeff" + RAW.replace("\n", "\r\n\r\n"),
    "utf16.tsv": RAW.encode("utf-16"),
    "decomposed.tsv": unicodedata.normalize("NFD", RAW),
    "numbered.tsv": "".join(f"{n}\t{en}\t{n + 50}\t{de}\n" for n, (en, de) in enumerate(PAIRS)),
    "credited.tsv": RAW.replace("\n", "\tCC-BY, by somebody\n"),
    "bars.txt": RAW.replace("\t", " ||| "),
    "headed.tsv": "en\tde\n" + RAW,
    "pandas.tsv": table(HEADED, delimiter="\t"),
    "all quoted.tsv": table(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "plain.csv": table(HEADED),
    "headless.csv": table(PAIRS),
    "mac.csv": table(HEADED, lineterminator="\r"),
    "semicolons.csv": table(HEADED, delimiter=";"),
    "titled.csv": "My corpus,\nExported by,Ann\n,\n" + table(HEADED),
    "joined.csv": table(HEADED[:5]) + table([HEADED[0], *HEADED[5:]]),
    "names.csv": table([("ID", "English text", "German"), *((1, *pair) for pair in PAIRS)]),
    "sides.csv": table([("target", "source"), *(pair[::-1] for pair in PAIRS)]),
    "broken lines.csv": table([[cell.replace(" ", "\n", 1) for cell in row] for row in HEADED]),
    "flat.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
    "flat.parquet": parquet(RECORDS),
    "memory.tmx": TMX,
    "memory.tmx.gz": TMX,
    "utf16.tmx": TMX.encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_table_gives_the_same_pairs(name):
    write(name, FORMS[name])
    assert read(name) == read(name, **EN_DE) == {"train": PAIRS}


def test_languages_are_found_by_name_in_any_order():
    write("a.jsonl", "\n".join(map(json.dumps, NESTED)))
    write("b.parquet", parquet(NESTED))
    write("c.csv", table(HEADED))
    write("d.en-de.tsv", RAW)
    write("e.tmx", TMX)
    for name in ("a.jsonl", "b.parquet", "c.csv", "d.en-de.tsv", "e.tmx"):
        assert read(name, **EN_DE)["train"] == PAIRS
        back = read(name, data__source="deu", data__target="English")["train"]
        assert back == [pair[::-1] for pair in PAIRS]
    assert read(write("f.tsv", RAW), data__columns="2,1")["train"][4] == ("Nein", "No")
    [part] = locate(write("g.csv", FORMS["names.csv"]), task_for("g.csv").config.data).parts[
        "train"
    ]
    assert part.reading == "columns: source = English text, target = German. Not used: ID."


def test_a_null_in_the_first_record_does_not_turn_the_direction():
    write("a.jsonl", "\n".join(map(json.dumps, [{"en": None, "de": "leer"}, *RECORDS])))
    assert read("a.jsonl") == {"train": PAIRS}


def test_chinese_is_found_in_either_column_and_scored_by_its_own_tokeniser():
    write("a.tsv", "".join(f"我有{n}只猫。\tI have {n} cats.\n" for n in range(30)))
    settings = {"data.source": "en", "data.target": "zh", "data.both_directions": True}
    assert read("a.tsv", **settings)["train"][2] == ("I have 2 cats.", "我有2只猫。")
    protocol = prepare("a.tsv", **settings)[1].protocol
    assert "|tok:zh|" in protocol["bleu_en_zh"]
    assert "|tok:13a|" in protocol["bleu_zh_en"]


LAYOUTS = {
    "multi30k": ["train.{}.gz", "val.{}.gz", "test_2016_flickr.{}.gz"],
    "wmt": ["europarl-v7.de-en.{}", "newsdev2017.{}", "newstest2014.{}"],
    "opus": ["opus.de-en-train.{}", "opus.de-en-dev.{}", "opus.de-en-test.{}"],
    "iwslt": ["train.tags.de-en.{}", "valid.{}", "tst2013.{}"],
    "folders": ["train/{}.txt", "dev/{}.txt", "test/{}.txt"],
    "suffixes": ["train_{}.txt", "val_{}.txt", "test_{}.txt"],
    "prefixes": ["{}-train.txt", "{}-val.txt", "{}-test.txt"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_aligned_files_are_found_by_their_usual_names(layout):
    parts = {"train": PAIRS[:6], "val": PAIRS[6:8], "test": PAIRS[8:]}
    for pattern, pairs in zip(LAYOUTS[layout], parts.values(), strict=True):
        aligned(f"data/{pattern}", pairs)
    for name in ("README.txt", "LICENSE", "Tatoeba.de-en.ids", "Tatoeba.de-en.xml", ".DS_Store"):
        write(f"data/{name}", "other")
    assert read("data", **EN_DE) == parts


def test_a_wmt_folder_joins_its_corpora_and_never_trains_on_a_test_set():
    aligned("data/commoncrawl.de-en.{}", PAIRS[:4])
    aligned("data/europarl-v7.de-en.{}", PAIRS[4:8])
    aligned("data/europarl-v7.fr-en.{}", languages=("en", "fr"))
    aligned("data/newstest2012.{}", PAIRS[8:9])
    aligned("data/newstest2013.{}", PAIRS[9:10])
    for side, name in enumerate(("src.en", "ref.de")):
        segment = f'<seg id="1">{escape(PAIRS[3][side])}</seg>'
        write(f"data/newstest2014-ende-{name}.sgm", f"<doc>\n<p>\n{segment}\n</p>\n</doc>\n")
    with pytest.raises(UsageError, match=r"3 sets named like a test split(.|\n)*data.test_set="):
        read("data", **EN_DE)
    found = read("data", **EN_DE, data__val_set="2013", data__test_set="newstest2014")
    assert found == {"train": PAIRS[:8], "val": PAIRS[9:10], "test": PAIRS[3:4]}


def test_shards_of_a_split_are_joined():
    write("data/train-00000-of-00002.parquet", parquet(NESTED[:5]))
    write("data/train-00001-of-00002.parquet", parquet(NESTED[5:10]))
    write("data/validation-00000-of-00001.parquet", parquet(NESTED[10:]))
    assert read("data", **EN_DE) == {"train": PAIRS[:10], "val": PAIRS[10:]}


def test_a_table_may_be_called_dataset_beside_hugging_faces_own_notes():
    write("data/dataset_train.tsv", RAW)
    write("data/dataset_test.tsv", RAW)
    for name in ("dataset_info.json", "dataset_dict.json", "state.json"):
        write(f"data/{name}", "{}")
    assert read("data") == {"train": PAIRS, "test": PAIRS}
    Path("data/dataset_train.tsv").rename("data/corpus.tsv")
    assert read("data") == {"train": PAIRS, "test": PAIRS}


def test_only_newlines_end_a_line():
    write("data/train.en", "a\u2028b\r\nc\x85d\ne\rf\ng\x0ch\tend")
    write("data/train.de", "1\n2\n3\n4\n\n")
    pairs = read("data", **EN_DE)["train"]
    assert pairs == [("a b", "1"), ("c d", "2"), ("e f", "3"), ("g h end", "4")]


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        (
            {"train.en": "a\nb\nc\n", "train.de": "a\nb\n"},
            EN_DE,
            r"train\.en has 3 lines, and .*train\.de has 2",
        ),
        ({"train.en": "a\n", "train.de": "a\n"}, {}, "data.source=de data.target=en"),
        ({"train.en": "a\n", "train.fr": "a\n"}, EN_DE, "does not have both en and de.*'en', 'fr'"),
        ({"train.en": "a", "train.de": "a", "val.en": "a"}, EN_DE, r"val\.en has no file in de"),
        ({"test.en": "a", "test.de": "a"}, EN_DE, "nothing to train on"),
        ({"train.en": "", "train.de": ""}, EN_DE, "it is empty"),
        ({"train.en": "a\rb\rc\r", "train.de": "a\rb\rc\r"}, EN_DE, r"with \\r alone"),
        ({"train.en": "a" * 2**21, "train.de": "a"}, EN_DE, "line 1: longer than the limit"),
        ({"train.en": "a\n" * 9, "train.de": b"gr\xfcn\n" * 9}, EN_DE, "data.encoding"),
        ({"train.en": "a\n" * 9, "train.de": "b\n" * 9}, EN_DE, "Too few different sentences"),
        ({"picture.png": b"\0\1"}, {}, "no parallel text"),
        ({"a.txt": "One sentence.\nAnother one.\n"}, {}, "a pair of sentences on most lines"),
        ({"a.csv": "en,fr\na,b\n"}, EN_DE, "does not have both en and de"),
        ({"a.csv": "en,de,fr\na,b,c\n"}, {}, "does not show what to translate"),
        ({"a.csv": "en,de,de\na,b,c\n"}, EN_DE, "two 'de' columns"),
        ({"a.csv": 'en,de\na,b\n"c,d\ne,f\ng,h\n'}, {}, "line 3: a quote opens"),
        ({"a.csv": "en,de\n" + "a,b\n" * 20 + "a, b,c\n" * 9}, {}, "line 22: not one source"),
        ({"train.tsv": RAW, "test.tsv": RAW + "a\tb\tc\n"}, {}, "line 13: 3 cells"),
        ({"a.tsv": RAW}, {"data.columns": "1,3"}, "only 2 columns"),
        ({"a.jsonl": '{"en": "a", "de": "b"}\n{"en": \n'}, {}, "line 2: not valid JSON"),
        ({"a.parquet": parquet(RECORDS)[:-20]}, {}, "damaged Parquet"),
        ({"a.tmx": TMX[:-30]}, {}, "not valid TMX"),
        ({"a.tsv": RAW}, {"data.max_length": 1}, "No training pair is left: .* over-long"),
        ({"a.tsv": RAW}, {"data.vocabulary_size": 10}, "has no room"),
        ({"a.tsv": RAW}, {"data.vocabulary": "data/a.tsv"}, "not a SentencePiece model"),
        ({"a.tsv": RAW}, {"model.name": "transfomer"}, r"Did you mean transformer\?"),
        ({"a.tsv": RAW}, {"model.name": "./absent"}, "is not a folder"),
        ({"a.tsv": RAW}, {"data.source": "en"}, "both data.source and data.target"),
    ],
)
def test_bad_data_is_refused_with_its_cause(files, settings, message):
    for name, content in files.items():
        write(f"data/{name}", content)
    with pytest.raises(UsageError, match=message):
        prepare("data", **settings)


def test_an_entity_bomb_in_tmx_is_refused():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    write(
        "a.tmx", f'<?xml version="1.0"?><!DOCTYPE tmx [<!ENTITY e0 "x">{entities}]><tmx>&e12;</tmx>'
    )
    with pytest.raises(UsageError, match="not valid TMX"):
        read("a.tmx")


def test_a_named_encoding_is_used():
    with pytest.raises(UsageError, match=r"of the first 1,001 pairs.*data.encoding=cp1252"):
        read(write("long.tsv", "five\tпять\n".encode("cp1251") * 5000))
    write("a.tsv", RAW.encode("cp1252"))
    assert read("a.tsv")["train"] == PAIRS
    assert "is read as Windows-1252" in prepare("a.tsv")[1].warnings[0]
    assert read("a.tsv", data__encoding="windows-1252")["train"] == PAIRS
    sides = '<tuv xml:lang="en"><seg>green</seg></tuv><tuv xml:lang="de"><seg>grün</seg></tuv>'
    write("b.tmx", f"<tmx><body><tu>{sides}</tu></body></tmx>".encode("utf-16"))
    assert read("b.tmx", data__encoding="windows-1252")["train"] == [("green", "grün")]


def test_training_loses_bad_pairs_and_the_test_keeps_every_reference_whole():
    long = " ".join(["Satz"] * 100)
    for split in ("train", "test"):
        write(
            f"data/{split}.en",
            b"\nlong\nbad \xff byte\n" + "".join(f"{en}\n" for en, _ in PAIRS).encode(),
        )
        write(f"data/{split}.de", f"leer\n{long}\nByte\n" + "".join(f"{de}\n" for _, de in PAIRS))
    task, prepared = prepare("data", **EN_DE, data__val="none", data__max_length=40)
    assert (prepared.examples, prepared.skipped) == ({"train": 12, "val": 0, "test": 15}, 3)
    assert contents(task, prepared, "train") == PAIRS
    for warning in prepared.warnings[-2:]:
        assert "1 empty (first: " in warning
        assert ".de, line 3)" in warning
        assert "1 undecodable" in warning
        assert "1 over-long" in warning
    test = task.open(prepared.folder, "test")
    assert test.table["target"][:3].to_pylist() == ["leer", long, "Byte"]
    assert len(test.batch(np.array([1]), None).labels) == 40 + 1  # cut first, so the end stays


def test_held_out_splits_share_no_source_in_either_direction():
    rows = [(f"{'Say' if n % 2 else 'say'} {n % 90}", f"Sag {n % 130}") for n in range(300)]
    write("a.tsv", "".join(f"{en}\t{de}\n" for en, de in rows))

    def splits(**settings):
        task, prepared = prepare("a.tsv", data__held_out=5, **settings)
        found = {s: contents(task, prepared, s) for s, size in prepared.examples.items() if size}
        sources = [{source.lower() for source, _ in each} for each in found.values()]
        assert len(set.union(*sources)) == sum(map(len, sources))
        assert sum(map(len, found.values())) + prepared.skipped in (300, 600)
        return found

    one, both = splits(), splits(data__both_directions=True)
    assert sorted(one["train"] + one["val"] + one["test"]) == sorted(rows)
    assert len({source.lower() for source, _ in one["test"]}) == 5
    assert both["test"][::2] == one["test"] == splits(data__val="none")["test"]
    assert both["test"][1::2] == [pair[::-1] for pair in one["test"]]
    assert splits(data__seed=1)["test"] != one["test"]


def test_batches_are_gathered_across_record_batches(monkeypatch):
    monkeypatch.setattr(text, "ROWS", 7)
    pairs = list(sample.pairs(100, 0))
    write("a.tsv", "".join(f"{en}\t{de}\n" for en, de in pairs))
    task, prepared = prepare(
        "a.tsv", data__val="none", data__test="none", data__vocabulary_sample=90
    )
    data = task.open(prepared.folder, "train")
    assert len(data.table.to_batches()) == 15
    assert contents(task, prepared, "train") == pairs
    batch = data.batch(np.array([99]), None)
    assert data.lengths()[99] == max(batch.source.shape[1], batch.target.shape[1])


def test_the_vocabulary_comes_from_training_text_and_fits_its_size():
    aligned("data/train.{}")
    aligned("data/test.{}", [("Ω", "Ж")])
    _, prepared = prepare("data", **EN_DE, data__val="none")
    pieces = SentencePiece(prepared.assets[FILE])
    marks = pieces.marks
    assert pieces.size < 100
    assert pieces.unknown in pieces.encode(["Ж"], 1)[0]
    assert len({marks.pad, marks.end, marks.lead[0][0], marks.lead[1][0], pieces.unknown}) == 5


def test_a_supplied_vocabulary_gets_marks_of_its_own():
    with Path("own.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(RAW.split()),
            **{"model_writer": file, "vocab_size": 60, "character_coverage": 1, "minloglevel": 2},
        )
    write("a.tsv", RAW)
    task, prepared = prepare(
        "a.tsv", data__vocabulary="own.model", data__val="none", data__test="none"
    )
    pieces = SentencePiece(prepared.assets[FILE])
    assert prepared.assets[FILE] == Path("own.model").read_bytes()
    assert (pieces.unknown, pieces.marks.pad, pieces.size) == (0, 60, 62)
    assert contents(task, prepared, "train") == PAIRS


def test_the_fingerprint_follows_the_text_and_not_its_form_or_place():
    write("a.tsv", RAW)
    write("b.csv", table(HEADED))
    write("c.tsv", RAW.replace("Nein", "Doch"))
    prints = [
        prepare(name, cache=name + "-cache")[1].fingerprint for name in ("a.tsv", "b.csv", "c.tsv")
    ]
    assert prints[0] == prints[1] != prints[2]


def test_the_real_corpora_are_read_whole():
    multi30k = read(shared("multi30k"), **EN_DE)
    assert [len(pairs) for pairs in multi30k.values()] == [29_000, 1_014, 1_000]
    tatoeba = read(shared("tatoeba-cmn"), data__source="zh", data__target="en")["train"]
    assert (len(tatoeba), tatoeba[0]) == (29_155, ("嗨。", "Hi."))
