"""Several test sets, and scores beside those of the `sacrebleu` command."""

import json
import subprocess
from pathlib import Path

import pytest
from harness import BIN, folder, predictions, raytrain, refused
from sacrebleu.tokenizers import tokenizer_ja_mecab

from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.tasks.translation import metrics

WORDS = {"a": "ein", "dog": "Hund", "cat": "Katze", "sees": "sieht", "big": "groß", "now": "nun"}


def sacrebleu(references, hypotheses, *options):
    command = [BIN / "sacrebleu", references, "-i", hypotheses, "-w", "6", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def write_set(name, numbers):
    english = [[[*WORDS][n // 6**place % 6] for place in range(5)] for n in numbers]
    Path("data").mkdir(exist_ok=True)
    Path(f"data/{name}.en").write_text("".join(" ".join(e) + ".\n" for e in english))
    Path(f"data/{name}.de").write_text(
        "".join(" ".join(map(WORDS.get, e)) + ".\n" for e in english)
    )


def test_each_test_set_has_the_scores_of_the_sacrebleu_command():
    write_set("train", range(0, 7776, 11))
    write_set("test2016", range(1, 7776, 11 * 31))
    write_set("test2017", range(2, 7776, 11 * 53))
    job = "submit task=translation data.path=data data.source=en data.target=de model.width=32"
    job += " model.layers=1 train.steps=40 train.threads=1"
    refused(job, "data.test_set=ONE,OTHER scores several apart")
    refused(f"{job} data.test_set=2016,2018", "2018", "must match one set")
    refused(f"{job} data.test_set=2016,test2016", "twice")
    summary = raytrain(f"{job} data.test_set=test2017,test2016 --name run --json").json
    assert [row["set"] for row in predictions("run")] == ["test2017"] * 14 + ["test2016"] * 23
    reports = folder("run") / "reports"
    for kind in ("references", "hypotheses"):
        both = [(reports / f"{kind}.test{year}.de.txt").read_text() for year in (2016, 2017)]
        (reports / f"{kind}.all.de.txt").write_text("".join(both))
    assert (reports / "references.test2016.de.txt").read_text() == Path(
        "data/test2016.de"
    ).read_text()
    for name, prefix in (("test2016", "test2016/"), ("test2017", "test2017/"), ("all", "")):
        files = (reports / f"{kind}.{name}.de.txt" for kind in ("references", "hypotheses"))
        found = sacrebleu(*files, "-m", "bleu", "chrf", "ter", "--chrf-word-order", "2")
        for key, theirs in zip(("bleu", "chrfpp", "ter"), found, strict=True):
            ours = summary["metrics"][f"test/{prefix}{key}"]
            assert 0 < ours == pytest.approx(theirs["score"], abs=1e-5)
            assert summary["protocol"][key] == theirs["signature"]
    again = raytrain("evaluate run --data data --json").json["metrics"]
    assert again == pytest.approx({k: x for k, x in summary["metrics"].items() if "test/" in k})
    assert "[" in raytrain("compare run --significance --metric test2017/ter").out


def ways(language, script, **more):
    given = {"task": "translation", "data.source": "en", "data.target": language, **more}
    given["score.tokenizer"] = f"{language}-mecab"
    return metrics.directions(registry.configure(given).config, ["spaced", script])


@pytest.mark.parametrize(
    ("language", "script", "reference", "hypothesis"),
    [
        ("ja", "unspaced", "私は毎朝公園で犬と散歩します。", "私は毎晩公園で犬と散歩する。"),
        (
            "ko",
            "spaced",
            "나는 매일 아침 공원에서 산책을 합니다.",
            "나는 매일 밤 공원에서 산책을 한다.",
        ),
    ],
)
def test_japanese_and_korean_are_scored_with_mecab(language, script, reference, hypothesis):
    Path("ref").write_text(reference + "\n")
    Path("hyp").write_text(hypothesis + "\n")
    options = ["--ter-normalized", "--ter-asian-support"] * (script != "spaced")
    bleu, ter = sacrebleu("ref", "hyp", "-m", "bleu", "ter", "-tok", f"{language}-mecab", *options)
    there, back = ways(language, script, **{"data.both_directions": True})
    ours = metrics.Statistics([there], [hypothesis], [reference], [0], [1], True).scores()
    assert (ours["bleu"], ours["ter"]) == pytest.approx((bleu["score"], ter["score"]), abs=1e-5)
    assert 0 < ours["bleu"] < 100
    assert back.bleu.tokenizer_signature == "13a"


def test_a_missing_tokeniser_names_its_extra(monkeypatch):
    monkeypatch.setattr(tokenizer_ja_mecab, "MeCab", None)
    with pytest.raises(UsageError, match=r"raytrain\[ja\]"):
        ways("ja", "unspaced")
