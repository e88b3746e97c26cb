"""With neither Ray nor MLflow installed: one worker, torchrun and selftest."""

import json
import os
from pathlib import Path

import pytest
from harness import BIN, curve, folder, raytrain, start_installed

ABSENT = "import sys\nsys.modules.update(dict.fromkeys(['ray', 'mlflow', 'optuna', {more}]))\n"


def without(more=""):
    """Return the environment of processes to which these packages are missing."""
    Path("site").mkdir(exist_ok=True)
    Path("site/sitecustomize.py").write_text(ABSENT.format(more=more))
    return {"PYTHONPATH": f"{Path('site').absolute()}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_a_run_needs_neither_and_sync_catches_up_later(store):
    lacking = without()
    result = start_installed("submit task=toy train.steps=5 --name one", **lacking).wait().expect(0)
    assert result.out.count("MLflow") == 1
    assert "`raytrain sync one` sends it" in result.out
    assert not result.err
    program = [BIN / "torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    program += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "raytrain"]
    line = "resume one train.steps=9 --json"
    summary = start_installed(line, program=program, **lacking).wait().expect(0).json
    assert (summary["workers"], summary["mlflow_run_id"]) == (2, None)
    listed = start_installed("runs", **lacking).wait().expect(0)
    assert "MLflow" not in listed.out + listed.err

    [sent] = raytrain("sync --json").json
    history = store.get_metric_history(sent["mlflow_run_id"], "train/loss")
    assert {point.step: point.value for point in history} == curve("one")
    assert store.get_run(sent["mlflow_run_id"]).info.status == "FINISHED"


def test_what_needs_one_of_them_says_so():
    raytrain("submit task=toy train.steps=1 --name run")
    lacking = without()
    lines = {
        "submit task=toy --workers 2": "Starting 2 workers needs Ray",
        "tune task=toy optim.lr=grid:1,2": "A search needs Ray",
        "cluster start --port 20991 --dashboard-port 20992": "needs Ray",
        **dict.fromkeys(["sync", "ui", "export run"], "needs MLflow"),
    }
    commands = {line: start_installed(line, HOME=Path.cwd(), **lacking) for line in lines}
    for line, command in commands.items():
        assert lines[line] in command.wait().expect(2).err
    assert [each.name for each in folder("").iterdir()] == ["run"]


@pytest.mark.long
def test_selftest_passes_alone_and_leaves_nothing(home, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    lacking = without("'pytest', 'tensorboardX', 'transformers'") | {"TMPDIR": scratch}
    program = [BIN / "python", "-c", UNHURRIED]
    result = start_installed("selftest --quick --json", program=program, **lacking).wait().expect(0)
    report = result.json
    assert {each["task"] for each in report["checks"]} == {
        *("vqa", "translation", "recommendation", "federated")
    }
    for check in report["checks"]:
        assert set(check["promises"].values()) == {"ok"}
        assert check["difference"] <= check["tolerance"] == 1e-4
    speeds = {(each["task"], each["model"]): each for each in report["speeds"]}
    assert len(speeds) == 5
    base = speeds["translation", "transformer-base"]
    assert min(base["examples_per_s"], base["bare_examples_per_s"], base["flop_utilisation"]) > 0
    assert "Passed: 9 of 9" in result.err
    for private in (str(tmp_path), os.uname().nodename + " "):
        assert private not in result.err + json.dumps(report)
    assert not home.exists()
    assert not list(scratch.glob("raytrain-*"))


UNHURRIED = """
from raytrain.cli.main import main
from raytrain.selftest import suite

suite.LIMIT_S[True] = 3000  # other tests share the cores
suite.WINDOW_S[True] = 0.1
main()
"""
