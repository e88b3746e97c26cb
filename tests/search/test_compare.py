"""Tables and plots of runs."""

import csv
import io
import json
import statistics
from pathlib import Path

import pytest
import yaml
from harness import folder, raytrain, refused
from markdown_it import MarkdownIt
from PIL import Image

from raytrain.search.report import plots, tables

AWKWARD = "=SUM(A1)|<b>x</b> *y* $z_1$ \\input{a} 50% [l](u)\n#&~^"


def run(name, settings, **options):
    line = f"submit task=toy train.epochs=2 {settings} --name {name} --json"
    return raytrain(line, **options).json["metrics"]


@pytest.mark.slow
def test_seeds_are_averaged_and_each_cell_is_chosen_on_validation():
    made = {
        (width, lr, seed): run(
            f"r{width}-{lr}-{seed}", f"model.width={width} optim.lr={lr} seed={seed}"
        )
        for width, lr, seed in [
            (16, 0.03, 0),
            (16, 0.03, 1),
            (16, 1e-5, 0),
            (16, 1e-5, 1),
            (4, 0.03, 0),
        ]
    }
    run("broken", "model.width=2", TOY_FAULT="nan:0:3", status=1)
    names = " ".join(path.name for path in sorted(folder("").iterdir()))
    tests = [made[16, 0.03, seed]["test/loss"] for seed in (0, 1)]
    mean, std = statistics.mean(tests), statistics.stdev(tests)

    result = raytrain(f"compare {names} r4 --plot curves.png")
    header, first, _, last = (line.split("  ") for line in result.out.splitlines())
    header = [cell.strip() for cell in header if cell]
    assert header == ["run", "model.width", "optim.lr", "seeds", "val/loss", "test/loss"]
    assert first[-1].strip() == f"{mean:.4f} ± {std:.4f}"
    assert "±" not in "".join(last)
    assert "Failed, and left out:\n  broken" in result.err
    assert Image.open("curves.png").width > 600

    rows = list(csv.DictReader(io.StringIO(raytrain(f"compare {names} --format csv").out)))
    assert [float(rows[0][key]) for key in ("test/loss", "test/loss std")] == [mean, std]
    result = raytrain(f"compare {names} --rows width --columns optim.name -o table.tex --digits 2")
    assert "best on validation, over optim.lr" in result.err
    assert Path("table.tex").read_text().splitlines()[5:7] == [
        rf"4 & ${made[4, 0.03, 0]['test/loss']:.2f}$ \\",
        rf"16 & $\mathbf{{{mean:.2f} \pm {std:.2f}}}$ \\",
    ]
    refused(f"compare {names} --metric los", "They have: train/loss, val/loss")
    refused(f"compare {names} --rows depth", "These differ: model.width, optim.lr")
    refused("compare broken", "None of these runs has a score")
    run("unlucky", "model.width=16 optim.lr=0.03 seed=2", TOY_FAULT="nan:0:3", status=1)
    chosen = raytrain(f"compare {names} unlucky --rows width --json").json
    assert chosen[1]["settings"]["optim.lr"] == "1.0e-05"
    refused(f"compare {names} --plot curves.gif", ".png")


def test_runs_with_one_seed_are_not_samples_of_each_other():
    run("one", "train.micro_batches=2")
    run("two", "", ranks=2)
    groups = raytrain("compare one two --json").json
    assert [each["settings"] for each in groups] == [{"workers": "1"}, {"workers": "2"}]
    run("again", f"model.name={json.dumps(AWKWARD[:10])}")
    assert "'=SUM(A1)|<" in raytrain("compare one again --format csv").out


def test_a_user_s_text_stays_text_in_every_format():
    header, rows = [AWKWARD, "n"], [[AWKWARD, "-0.5"], ["_a_", tables.Score(-1.0, None)]]
    flat = AWKWARD.replace("\n", " ")
    assert list(csv.reader(io.StringIO(tables.as_csv(header, rows)))) == [
        [f"'{flat}", "n", "n std"],
        [f"'{flat}", "-0.5", ""],
        ["_a_", "-1.0", ""],
    ]
    tokens = MarkdownIt("commonmark").enable("table").parse(tables.as_markdown(header, rows, 1))
    cells = [[(c.type, c.content) for c in each.children] for each in tokens if each.children]
    assert cells == [[("text", text)] for text in (flat, "n", flat, "-0.5", "_a_", "-1.0")]
    assert tables.as_latex(header, rows, 1).splitlines()[5] == (
        r"=SUM(A1)\textbar{}\textless{}b\textgreater{}x\textless{}/b\textgreater{} {*}y{*} "
        r"\$z\_1\$ \textbackslash{}input\{a\} 50\% {[}l{]}(u) "
        r"\#\&\textasciitilde{}\textasciicircum{} & -0.5 \\"
    )


@pytest.mark.parametrize("label", [r"$\nonsense{$", "_hidden", "中文"])
def test_a_label_is_drawn_as_it_is(label, recwarn):
    picture = plots.curves({"val/loss": {label: [{1: 1.0, 2: 0.5}, {1: 2.0}]}}, "svg")
    assert f"<!-- {label} -->" in picture.decode()
    assert not [each for each in recwarn if each.category is UserWarning]


def test_a_setting_that_only_one_task_has_is_no_difference():
    run("toy", "")
    raytrain("submit task=recommendation model.name=pop --name pop")
    differing = raytrain("compare toy pop --json").json[0]["settings"]
    assert {"task", "model.name"} <= set(differing)
    assert not {"model.batch_norm", "eval.mode"} & set(differing)


def test_a_run_from_before_a_setting_existed_is_a_seed_like_any_other():
    run("old", "seed=0")
    run("new", "seed=1")
    config = yaml.safe_load((file := folder("old") / "config.yaml").read_text())
    del config["train"]["clip_norm"]
    file.write_text(yaml.safe_dump(config))
    assert [each["seeds"] for each in raytrain("compare old new --json").json] == [[0, 1]]
