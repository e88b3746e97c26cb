"""The Python API, as a notebook uses it."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import curve, raytrain

import raytrain as api

DOC = Path(__file__).parents[1] / "docs/python.md"


def test_the_api_is_these_names_and_importing_it_loads_nothing_heavy():
    def public(kind):
        return sorted(name for name in vars(kind) if name[0] != "_")

    assert all(getattr(api, name) for name in api.__all__)
    assert public(api.Run) == [
        "export",
        "load_model",
        "metrics",
        "name",
        "settings",
        "status",
        "summary",
    ]
    assert public(api.Model) == ["module", "predict"]
    for name in [*api.__all__, *public(api.Run), *public(api.Model)]:
        assert re.search(rf"`[\w.]*\b{name}\b", DOC.read_text()), name
    for function in (api.submit, api.tune):
        for name in inspect.signature(function).parameters:
            assert name[0] == "_" or re.search(rf"\b{name}\b", DOC.read_text()), name
    code = "import sys, raytrain; raytrain.open_run; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "raytrain.api" in loaded.split()
    assert not {"torch", "ray", "mlflow", "click"} & set(loaded.split())


def test_a_run_from_python_is_the_command_s_run(store, capsys):
    Path("job.yaml").write_text("optim: {lr: 0.5}\nseed: 3")
    threads = torch.get_num_threads()
    settings = {"train": {"steps": 9}, "optim.lr": 0.01, "train.threads": threads + 1}
    run = api.submit("toy", settings, config=Path("job.yaml"), name="first", tags={"try": 1})
    assert torch.get_num_threads() == threads
    assert "step 9  test/loss" in capsys.readouterr().err
    same = raytrain("submit task=toy train.steps=9 optim.lr=0.01 seed=3 --name same --json").json
    assert run.metrics()["train/loss"] == pytest.approx(curve("same"))
    assert run.summary()["metrics"] == pytest.approx(same["metrics"])
    assert (run.name, run.status, run.settings()["optim.lr"]) == ("first", "finished", 0.01)
    assert api.open_run("fir").summary() == run.summary()
    assert store.get_run(run.summary()["mlflow_run_id"]).data.tags["try"] == "1"


def test_mistakes_and_failures_are_exceptions(store, monkeypatch):
    for call, told in [
        (lambda: api.submit("toy", {"optim.rate": 1}), "Unknown setting"),
        (lambda: api.submit("toy", workers=0), "above 0"),
        (lambda: api.submit("toy", workers=(3, 2)), "the least and the most"),
        (lambda: api.tune("toy", scheduler="ash"), "Did you mean asha"),
        (lambda: api.open_run("absent"), "no run"),
    ]:
        with pytest.raises(api.UsageError, match=told):
            call()
    monkeypatch.setenv("TOY_FAULT", "bug:0:3")
    with pytest.raises(api.RunFailedError, match="the toy's own bug") as failure:
        api.submit("toy", quiet=True)
    assert failure.value.run.status == "failed"
    assert list(failure.value.run.metrics()["train/loss"]) == [1, 2]
