"""The layouts of IWSLT, WMT and Hugging Face, several references, and columns that are no text."""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pytest
import sacrebleu
from test_mt_data import (
    EN_DE,
    HEADED,
    NESTED,
    PAIRS,
    RAW,
    aligned,
    parquet,
    prepare,
    read,
    table,
    task_for,
    write,
)

from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.tasks.translation.data.requests import read_sources

TRAIN, VAL, TEST = PAIRS[6:], PAIRS[:3], PAIRS[3:6]
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
TRIPLES = [(en, de, f"Also {de}") for en, de in TEST]


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def segs(texts, spell=escape):
    return lines(f'<seg id="{n}"> {spell(text)} </seg>' for n, text in enumerate(texts, 1))


def sgml(texts, document="a", spell=escape):
    return f'<doc sysid="ref" docid="{document}">\n<p>\n{segs(texts, spell)}</p>\n</doc>\n'


def column(rows, number):
    return [row[number] for row in rows]


def told(prepared):
    return "\n".join(prepared.notes), "\n".join(prepared.warnings)


@pytest.mark.parametrize("year", [2014, 2017])
def test_iwslt_loses_its_tags_and_is_scored_on_its_xml(year):
    tags = ["<url>http://a.org/1</url>", "<talkid>1</talkid>", "<title>A talk</title>"]
    for side, language in enumerate(("en", "de")):
        texts = column(TRAIN, side)
        rows = [*tags, *texts[:2], *tags, *texts[2:]]
        if year == 2017:
            credits = ['<translator href="b">Bo</translator>'] * side
            rows = ['<doc docid="1" genre="lectures">', *rows, *credits, "</doc>"]
        write(f"iwslt/en-de/train.tags.en-de.{language}", lines(rows))
        for name, pairs in (("dev2010", VAL), ("tst2010", TEST)):
            body = sgml(column(pairs, side), spell=str)  # with a bare & and <
            xml = f'<?xml version="1.0"?>\n<mteval><srcset setid="x">{body}</srcset></mteval>'
            write(f"iwslt/en-de/IWSLT14.TED.{name}.en-de.{language}.xml", xml)
    write("iwslt/en-de/train.de", "Text for a language model.\n")
    assert read("iwslt", **EN_DE) == read("iwslt/en-de", **EN_DE) == SPLITS
    notes, warnings = told(prepare("iwslt/en-de", **EN_DE)[1])
    assert "not used: train.de" in notes
    assert f"{6 if year == 2014 else 8} of train.tags.en-de.en" in warnings
    xml = Path("iwslt/en-de/IWSLT14.TED.tst2010.en-de.en.xml")
    assert [text.strip() for text in read_sources(xml, "en", None)] == column(TEST, 0)


def test_a_sentence_that_looks_like_a_tag_stays_in_other_corpora():
    aligned("data/train.{}", pairs := [*PAIRS, ("<title> is a tag", "Ein Tag ist <title>")])
    assert read("data", **EN_DE) == {"train": pairs}


def test_wmts_folders_give_the_sets_of_the_direction_that_is_asked_for():
    aligned("wmt/training/europarl-v7.de-en.{}", TRAIN)
    aligned("wmt/dev/newstest2013.{}", VAL)
    for way, pairs in (("ende", TEST), ("deen", VAL)):
        for side, language in enumerate(("en", "de")):
            role = "src" if way.startswith(language) else "ref"
            write(f"wmt/test/newstest2016-{way}-{role}.{language}.sgm", sgml(column(pairs, side)))
    assert read("wmt", **EN_DE) == read("wmt", **EN_DE, data__test_set="2016") == SPLITS
    back = read("wmt", data__source="de", data__target="en")
    assert back["test"] == [pair[::-1] for pair in VAL]
    assert "val" not in read("wmt", **EN_DE, data__val="none")  # it would be trained on


@pytest.mark.parametrize(
    "names",
    [
        "generaltest22.en-de.src.en generaltest22.en-de.ref.A.de generaltest22.en-de.ref.B.de",
        "sources/tst.en-de.src.en references/tst.en-de.refA.de references/tst.en-de.refB.de",
        "newstest2021.src.en newstest2021.ref.ref-A.de newstest2021.ref.ref-C.de",
        "wmttest22.en-de.src wmttest22.en-de.ref-A wmttest22.en-de.ref-B",
        "test.en test.de.0 test.de.1",
        "test.en test.de0 test.de1",
        "test.en test.de test.ref2.de",
        "test.en test.ref0 test.ref1",
        "test.en.src test.de.ref0 test.de.ref1",
    ],
)
def test_several_references_are_found_by_their_names(names):
    write("data/news-commentary.en-de.tsv", lines(map("\t".join, TRAIN)))
    write("data/generaltest2022.en-de.hyp.Online-A.de", lines(column(VAL, 1)))
    for number, name in enumerate(names.split()):
        write(f"data/{name}", lines(column(TRIPLES, number)))
    assert read("data", **EN_DE) == {"train": TRAIN, "test": TRIPLES}


def test_src_and_tgt_have_the_languages_of_their_sets_name():
    aligned("a/train.de-en.{}", languages=("tgt", "src"))
    aligned("b/train.de.{}", languages=("src", "tgt"))
    assert read("a", **EN_DE) == read("b", **EN_DE) == read("b") == {"train": PAIRS}


def test_numbered_files_of_both_languages_are_shards():
    aligned("data/train.{}.00", PAIRS[:5])
    aligned("data/train.{}.01", PAIRS[5:])
    assert read("data", **EN_DE) == {"train": PAIRS}


def test_segments_are_paired_by_their_ids_and_may_have_several_references():
    aligned("data/train.{}", TRAIN)
    write("data/test.en.sgm", sgml(column(TEST[:2], 0), "a") + sgml(column(TEST[2:], 0), "b"))
    documents = [
        sgml(column(rows, number), name)
        for number in (1, 2)
        for name, rows in (("b", TRIPLES[2:]), ("a", TRIPLES[:2]))
    ]
    write("data/test.de.sgm", "".join(documents))
    assert read("data", **EN_DE)["test"] == TRIPLES


def test_wmts_xml_has_sources_and_references_in_one_file():
    aligned("data/train.{}", TRAIN)
    tags = ('src lang="en"', 'ref lang="de" translator="A"', 'ref lang="de" translator="B"')
    parts = [f"<{tag}><p>{segs(column(TRIPLES, n))}</p></{tag[:3]}>" for n, tag in enumerate(tags)]
    system = f'<hyp system="x" lang="de"><p>{segs("abc")}</p></hyp>'
    documents = f'<doc id="a">{"".join(parts)}{system}</doc><doc testsuite="b">{parts[0]}</doc>'
    xml = write("data/wmttest2023.en-de.all.xml", f'<dataset id="w">{documents}</dataset>')
    assert read("data", **EN_DE)["test"] == TRIPLES
    assert "left out 1 of 2 documents" in told(prepare("data", **EN_DE)[1])[1]
    assert [text.strip() for text in read_sources(xml, "en", None)] == column(TEST, 0) * 2


REFERENCES = {
    "a.csv": table([("source", "ref1", "ref2"), *TRIPLES]),
    "b.csv": table([("en", "de", "de_2"), *TRIPLES]),
    "c.csv": table([("en", "de"), *((en, repr(rest)) for en, *rest in TRIPLES)]),
    "d.jsonl": lines(json.dumps({"source": en, "references": rest}) for en, *rest in TRIPLES),
    "e.parquet": parquet([{"source": en, "target": r[0], "references": r} for en, *r in TRIPLES]),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_table_has_references_in_numbered_columns_or_in_lists(name):
    assert read(write(name, REFERENCES[name])) == {"train": TRIPLES}


@pytest.mark.parametrize("both", [False, True])
def test_several_references_are_scored_as_the_sacrebleu_command_reads_their_files(both):
    sources = ["The cat sleeps here today.", "A dog runs in the park.", "It rains all day long."]
    first = ["Die Katze schläft heute hier.", "", "Es regnet den ganzen Tag."]
    second = ["Heute schläft der Kater hier.", "Ein Hund rennt im Park.", "Den Tag über regnet es."]
    guesses = ["Heute schläft der Kater.", "Ein Hund rennt im Garten.", "Es regnet den Tag über."]
    aligned("data/train.{}")
    for name, texts in (("src.en", sources), ("ref.A.de", first), ("ref.B.de", second)):
        write(f"data/test.{name}", lines(texts))
    task, prepared = prepare("data", **EN_DE, data__both_directions=both)
    hypotheses = [text for pair in zip(guesses, sources, strict=True) for text in pair[: 1 + both]]
    ones = [1] * len(hypotheses)
    predictions = pa.table({"hypothesis": hypotheses, "loss": ones, "tokens": ones})
    new = task.prepare_new(Path("data/test*").absolute(), "test", prepared.assets, Path("c"), print)
    suffix, metrics = "_en_de" * both, {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}
    for each in (prepared, new):
        scores = task.score(test := task.open(each.folder, "test"), predictions)
        for name, metric in metrics.items():
            expected = metric.corpus_score(guesses, [first, second]).score
            assert scores[name + suffix] == pytest.approx(expected)
            assert expected > metric.corpus_score(guesses, [first]).score
        assert each.protocol[f"bleu{suffix}"].startswith("nrefs:2|")
    assert prepared.protocol["references"] == "val 1; test 2"
    files = task.report(test, predictions)
    written = [files[f"references{n}.de.txt"].decode().splitlines() for n in ("", "2")]
    assert metrics["bleu"].corpus_score(guesses, written).score == scores[f"bleu{suffix}"]
    if both:
        assert scores["bleu_de_en"] == pytest.approx(100)
        assert prepared.protocol["bleu_de_en"].startswith("nrefs:1|")


def test_a_held_out_split_keeps_the_references_of_its_table():
    write("a.csv", table([("en", "de_1", "de_2"), *((en, de, f"{de}!") for en, de in PAIRS)]))
    prepared = prepare("a.csv", **EN_DE)[1]
    assert prepared.protocol["bleu"].startswith("nrefs:2|")
    assert "the first is trained on" in told(prepared)[0]


@pytest.mark.parametrize(
    "name",
    ["wmttest2022.de-en", "generaltest2023", "testB", "floresDevtest", "tst-COMMON", "TestData"],
)
def test_a_test_in_any_spelling_is_the_test(name):
    aligned("data/parliament.de-en.{}", TRAIN)
    aligned("data/latest-testament.{}", VAL)
    aligned(f"data/{name}.{{}}", TEST)
    assert read("data", **EN_DE) == {"train": VAL + TRAIN, "test": TEST}


@pytest.mark.parametrize("name", ["eval", "heldout", "train+test", "train/newstest2009"])
def test_other_held_out_sets_are_not_trained_on_and_are_named(name):
    for stem, pairs in {"corpus": TRAIN, "test": TEST, name: VAL}.items():
        aligned(f"data/{stem}.{{}}", pairs)
    assert read("data", **EN_DE) == {"train": TRAIN, "test": TEST}
    assert name.split("/")[0] in told(prepare("data", **EN_DE)[1])[1]


def test_settings_and_globs_name_each_splits_files():
    aligned("data/b/first.{}", TRAIN[:2])
    write("data/a/second.tsv", lines(map("\t".join, TRAIN[2:])))
    write("data/input.en", lines(column(VAL, 0)))
    write("data/wanted.de", lines(column(VAL, 1)))
    aligned("data/test1.{}", TEST[:1])
    aligned("data/test2.{}", TEST[1:])
    files = {
        "data.train_files": "data/b/first.*,data/a",
        "data.val_files": "data/input.en,data/wanted.de",
        "data.test_files": "data/test?.*",
    }
    assert read(None, **EN_DE, **files) == SPLITS
    assert read("data/b/fi*", **EN_DE) == {"train": TRAIN[:2]}
    found = read("data/a/second.tsv", **EN_DE, data__test_files="../test?.*")
    assert found == {"train": TRAIN[2:], "test": TEST}
    assert task_for(None, **files).config.model == task_for("data").config.model
    with pytest.raises(UsageError, match=r"first\.en has no file in de .*train_files"):
        read("data", **EN_DE, data__train_files="b/first.en")


@pytest.mark.parametrize(
    "pattern",
    [
        "data/{split}-0000{n}-of-00002-0123456789abcdef.parquet",
        "en-de/{split}-0000{n}-of-00002.parquet",
        "data/deu_Latn-eng_Latn/{split}/000{n}.parquet",
    ],
)
def test_a_hugging_face_folder_is_read_by_its_shards(pattern):
    for split, pairs in (("train", TRAIN), ("validation", VAL), ("test", TEST)):
        records = [{"translation": {"de": de, "en": en}} for en, de in pairs]
        for n, shard in enumerate((records[:1], records[1:])):
            write("hub/" + pattern.format(split=split, n=n), parquet(shard))
    write("hub/README.md", "A data set")
    write("hub/en-fr/train-00000-of-00001.parquet", parquet([{"en": "a", "fr": "b"}]))
    assert read("hub", **EN_DE) == SPLITS


def test_a_folder_for_each_language_is_read():
    for split, pairs in SPLITS.items():
        aligned(f"data/{{}}/{split}.txt", pairs)
    assert read("data", **EN_DE) == SPLITS


def test_every_file_and_column_is_accounted_for_even_when_the_cache_has_the_data():
    write("data/train.de-en.csv", table([("id", "de", "en"), *((1, b, a) for a, b in PAIRS)]))
    notes, warnings = told(prepare("data", **EN_DE)[1])
    assert "source = en, target = de. Not used: id." in notes
    assert "not used" not in notes + warnings
    write("data/train.de-en.tsv", RAW)
    write("data/train.fr-en.tsv", RAW)
    aligned("data/more/news.{}")
    prepared = prepare("data", **EN_DE)[1]
    assert sum(prepared.examples.values()) == len(PAIRS)
    for text in told(prepared):
        assert "more/ (2 files), train.de-en.tsv, train.fr-en.tsv" in text


def test_a_table_is_the_test_of_aligned_files_only_if_it_is_named_as_one():
    aligned("data/train.{}", TRAIN)
    write("data/test_scores.csv", "bleu,chrf\n1,2\n")
    assert read("data", **EN_DE) == {"train": TRAIN}
    write("data/test.tsv", lines(map("\t".join, TEST)))
    assert read("data", **EN_DE) == {"train": TRAIN, "test": TEST}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "eng\tdeu\t{en}\t{de}"),
        ("", "{n}\ten\t{en}\t{n}\tde\t{de}"),
        ("", "en-de\t{en}\t{de}"),
        ("lang1\tlang2\ttext1\ttext2", "eng_Latn\tdeu_Latn\t{en}\t{de}"),
        ("tgt_lang\tsrc_lang\tsource\ttarget", "de\ten\t{en}\t{de}"),
    ],
)
def test_columns_of_languages_say_what_each_row_holds(header, row):
    write("a.txt", lines([header, *(row.format(n=7, en=en, de=de) for en, de in PAIRS)]))
    assert read("a.txt") == read("a.txt", **EN_DE) == {"train": PAIRS}
    assert read("a.txt", data__source="de", data__target="en")["train"][4] == ("Nein", "No")
    assert prepare("a.txt")[1].settings["data.source"] == "en"


@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_rows_are_turned_round_or_left_out_by_their_languages(name):
    rows = [("eng", "deu", *pair) for pair in PAIRS[:6]] + [("eng", "fra", "Yes", "Oui")]
    rows += [("deu", "eng", de, en) for en, de in PAIRS[6:]]
    records = (json.dumps(dict(zip(("sl", "tl", "src", "tgt"), row, strict=True))) for row in rows)
    write(name, lines(map("\t".join, rows) if name == "a.tsv" else records))
    assert read(name, **EN_DE) == read(name, **EN_DE, data__columns="3,4") == {"train": PAIRS}
    assert "1 rows in other languages: eng-fra" in told(prepare(name, **EN_DE)[1])[1]
    assert len(read(name, data__source="source", data__target="target")["train"]) == 13
    with pytest.raises(UsageError, match=r"several pairs of languages.*data.source=eng"):
        read(name)
    with pytest.raises(UsageError, match=r"no row in en and it. It has: eng-deu, eng-fra"):
        read(name, data__source="en", data__target="it")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "http://a.org/{n}\thttp://b.de/{n}\t{en}\t{de}\t0.9"),
        ("", "doc{n}-s1\t{en}\t{de}"),
        ("", "news\tclip{n}.wav\t{en}\t{de}"),
        ("id\tsentence1\tsentence2", "{n}\t{en}\t{de}"),
    ],
)
def test_columns_without_sentences_are_passed_over(header, row):
    rows = (row.format(n=n, en=en, de=de) for n, (en, de) in enumerate(PAIRS * 2))
    assert read(write("a.tsv", lines([header, *rows]))) == {"train": PAIRS * 2}


def test_a_side_that_is_asked_for_and_is_no_text_gets_a_warning():
    write("a.csv", table([("en", "de"), *((f"http://a.org/{n}", "Ein Satz") for n in range(20))]))
    assert "source side holds URLs" in told(prepare("a.csv", **EN_DE)[1])[1]


XLIFF = '<?xml version="1.0"?>\n<!-- a --><xliff version="2.0"><file><unit/></file></xliff>'
PO = '# Comment, with commas\nmsgid "One, two"\nmsgstr "Eins, zwei"\n'
WORDS = lines(json.dumps({"en": en, "de": de.split()}) for en, de in PAIRS)


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"ui.xlf": XLIFF}, "ui.xlf", "XLIFF is not read. Export it as TMX"),
        ({"ui.xml": XLIFF}, "", "XLIFF is not read"),
        ({"de.txt": PO}, "de.txt", "PO is not read"),
        ({"de.po": PO}, "", "PO is not read"),
        ({"a.xml": '<?xml version="1.0"?><resources/>'}, "a.xml", "XML without TMX's units"),
        ({"a.en.sgm": sgml("ab")}, "a.en.sgm", "segments of one language"),
        ({"a.en.sgm": sgml("ab"), "a.de.sgm": sgml("abc")}, "", "2 segments, and .* has 3"),
        ({"a.en.sgm": sgml("ab"), "a.de.sgm": "<seg>a\n<seg>b</seg>"}, "", "line 1: a <seg> opens"),
        ({"a.en": "a\nb\n", "a.de0": "a\nb\n", "a.de1": "a\n"}, "", r"2 lines, and .*de1 has 1"),
        ({"a.jsonl": WORDS}, "", "column de holds lists of words"),
        ({"a.tsv": "a.jpg\tA cat\nb.jpg\tA dog\n"}, "", "1 holds file paths.*data.columns"),
        ({"a.csv": "source,text,target\n" + "web,A b,C d\n" * 20}, "", "source holds labels"),
        ({"a.tsv": "eng\tdeu\tOnly one text\n" * 9}, "", "column 1 holds languages"),
        ({"cs-en/train.tsv": RAW, "fr-en/train.tsv": RAW}, "", r"cs-en/(.|\n)*Name one folder"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(files, path, message):
    for name, content in files.items():
        write(f"data/{name}", content)
    with pytest.raises(UsageError, match=message):
        read(f"data/{path}", **EN_DE)


@pytest.mark.parametrize(
    ("reference", "tokenizer", "warning"),
    [
        ("Ein Haus@@ boot liegt da .", "none", "split into subwords"),
        ("▁Ein ▁Haus boot", "auto", "split into subwords"),
        ("Ein Hausboot , da .", "auto", "are tokenised, like 'Ein Hausboot , da .'"),
        ("Ein Hausboot , da .", "none", None),
        ("Une péniche ? Écris à a@@b.fr . . .", "auto", None),
    ],
)
def test_tokenised_references_get_a_warning(reference, tokenizer, warning):
    aligned("data/train.{}")
    aligned("data/test.{}", [(f"Boat {n}.", reference) for n in range(4)])
    warnings = told(prepare("data", **EN_DE, score__tokenizer=tokenizer)[1])[1]
    assert warning in warnings if warning else "references" not in warnings


def test_predict_reads_nested_records_and_columns_of_languages():
    english = column(PAIRS, 0)
    assert list(read_sources(write("a.parquet", parquet(NESTED)), "eng", None)) == english
    assert list(read_sources(write("a.csv", table(HEADED[:1] + TRAIN)), "en", None)) == english[6:]
    write("a.txt", "eng\tdeu\tYes\tJa\ndeu\teng\tNein\tNo\n\nfra\tdeu\tOui\tJa\n")
    *texts, bad = read_sources(Path("a.txt"), "en", None)
    assert (texts, bad.reason) == (["Yes", "No", ""], "line 4: it has no text in en.")
    with pytest.raises(UsageError, match="PO is not read"):
        read_sources(write("de.po", PO), "en", None)


def test_the_sample_is_prepared_without_charset_normalizer(monkeypatch):
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)
    task = registry.configure({"task": "translation", "data.sample_pairs": 50})
    assert sum(task.prepare(Path("cache").resolve(), print).examples.values()) == 50
