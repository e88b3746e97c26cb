"""bench.py names every benchmark, and each one imports and parses its options."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "benchmarks"
CALLS = {
    "peers": "bpr beam --update --data data --fashion-mnist idx",
    "recbole": "work --install-only",
    "joey": "multi30k work --epochs 1",
    "gpu": "runs --data data",
    "growth": "vqa federated --sizes 10 100",
    "tables": "reviews --scale 0.01 --repeats 2",
    "catalogue": "--workers 1",
    "loaders": "--steps 10",
    "planted": "--steps 10",
    "dropout": "neumf --seconds 1",
    "scale": "steps compare",
    "overheads": "saving",
    "starts": "trial recovery --repeats 1 --task vqa",
    "search": "bare bpr --movielens ml-100k",
    "federated-rounds": "--fashion-mnist idx",
    "vqa": "--frozen --vqa-rad rad --msvd msvd --seeds 1",
    "vqa-full-size": "msvd --weights swin.pth",
    "multi30k": "train.epochs=1 --recipe published",
    "recommendation": "ml-100k --models bpr train.epochs=1 --seeds 1",
    "ranx": "run test.inter",
    "federated": "snli --data data",
    "federated-compare": "--results runs.json --plot curves.png",
    "federated-privacy": "--fashion-mnist idx",
    "crashes": "--kills 3 --workers 2 --seed 1",
    "memory": "",
    "sharding": "memory hsdp",
    "cluster": "elastic doctor",
    "queue": "--steps 10",
    "streaming": "cluster --loaders 0",
    "slurm": "work",
    "use": "vqa mine",
}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("bench")


@pytest.mark.parametrize("name", CALLS)
def test_a_benchmark_imports_and_parses_its_options(bench, name, capsys):
    module, _ = bench.parse([name, *CALLS[name].split()])
    assert module.__name__ == bench.BENCHMARKS[name][0]
    assert callable(module.run)
    with pytest.raises(SystemExit, match="0"):
        bench.main([name, "--help"])
    assert module.__doc__.strip() in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--help", "--list"])
def test_the_list_names_every_benchmark(bench, option, capsys):
    assert bench.main([option]) == 0
    assert re.findall(r"^  (\S+)", capsys.readouterr().out, re.MULTILINE) == list(CALLS)


def test_there_is_no_other_entry_point(bench):
    files = [file for file in FOLDER.rglob("*.py") if file.parent.name != "scripts"]
    assert [file.name for file in files if "__main__" in file.read_text()] == ["bench.py"]
    runnable = [file for file in files if "\ndef run(" in file.read_text()]
    modules = {f"{file.parent.name}.{file.stem}" for file in runnable}
    assert modules == {module for module, _ in bench.BENCHMARKS.values()}


@pytest.mark.parametrize("name", ["bare_ddp", "clips", "flower_data", "predict_run"])
def test_the_peers_scripts_that_use_raytrain_import(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER / "peers/scripts")
    importlib.import_module(name)


@pytest.mark.parametrize(
    ("given", "rows", "smoke"),
    [("", [], False), ("bpr fedavg", ["bpr", "fedavg"], False), ("--smoke", [], True)],
)
def test_without_a_name_the_words_are_rows_of_peers(bench, given, rows, smoke):
    module, args = bench.parse(given.split())
    assert (module.__name__, args.parts, args.smoke) == ("peers.compare", rows, smoke)
    assert not module.ROWS.keys() & bench.BENCHMARKS.keys()


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ("growht", "`bench.py --list` names the other benchmarks"),
        ("scale step", "unknown part step. The parts are: steps, videos, compare"),
        ("search bpr", "bpr needs --movielens"),
        ("--update", "--update takes some rows"),
        ("bpr --update --smoke", "does not go with --smoke"),
    ],
)
def test_a_mistake_is_refused_before_any_work(bench, given, told, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(given.split())
    assert told in capsys.readouterr().err


def test_the_benchmarks_that_measure_memory_load_no_torch():
    """A child's peak memory starts from its parent's."""
    code = "import sys, bench; bench.parse([]); bench.parse(['growth']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=FOLDER, text=True).split()
    assert "speed.growth" in loaded
    assert "torch" not in loaded


def test_the_page_shows_a_valid_command_for_each_benchmark(bench):
    page = (ROOT / "docs/benchmarks.md").read_text()
    lines = re.findall(r"`bench\.py ([a-z][^`]*)`", page)
    shown = {bench.parse(shlex.split(line))[0].__name__ for line in lines}
    assert shown == {module for module, _ in bench.BENCHMARKS.values()}


def test_a_benchmark_runs_from_the_entry_point():
    rows = [f"{user},{(7 * user + 3 * turn) % 40}" for user in range(30) for turn in range(10)]
    Path("ratings.csv").write_text("\n".join(["user,item", *rows]))
    command = [sys.executable, FOLDER / "bench.py", "recommendation", "ratings.csv"]
    head, row = subprocess.check_output([*command, "--models", "pop"], text=True).splitlines()
    scores = dict(zip(head.split(" | "), row.split(" | "), strict=True))
    assert scores["model"] == "pop"
    assert scores["test/ndcg_at_10"] == scores["test/baseline/ndcg_at_10"]


def test_the_benchmarks_that_train_in_their_own_process_still_fit_the_engine(bench, home):
    rounds = importlib.import_module("speed.federated_rounds")
    job = {"data.sample_examples": 400, "train.steps": 2}
    assert next(rounds.round_times({"task": "federated", **job}, home / "cache")) > 0
    with importlib.import_module("quality.federated_compare").trained(job) as summary:
        assert (summary["status"], summary["steps"]) == ("finished", 2)
    assert not Path(summary["path"]).exists()
    assert not (home / "mlflow.db").exists()
