"""A run records the commit of each model from the hub, and keeps to it on every machine."""

import shutil
from pathlib import Path

import pytest
import yaml
from harness import assert_same_bits, folder, raytrain, refused, weights
from model_zoo import line_of
from safetensors.torch import load_file, save_file

OLD, NEW = "a" * 40, "b" * 40
KEYS = {"t5": ["revision"], "vqa-frozen": ["video_revision", "text_revision"]}


def publish(tiny_hub, commit, shift=0.0):
    """Move `main` of each model in Hugging Face's own cache, which offline stands for the hub."""
    for model in tiny_hub.iterdir():
        entry = Path(f"hf/hub/models--lab--{model.name}")
        file = shutil.copytree(model, entry / "snapshots" / commit) / "model.safetensors"
        save_file({k: v + shift for k, v in load_file(file).items()}, file, {"format": "pt"})
        (entry / "refs").mkdir(exist_ok=True)
        (entry / "refs/main").write_text(commit)


def recorded(name, keys):
    model = yaml.safe_load((folder(name) / "config.yaml").read_text())["model"]
    return {model[key] for key in keys}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tiny_hub):
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    publish(tiny_hub, OLD)


@pytest.mark.parametrize("name", KEYS)
def test_a_run_keeps_to_its_commit_when_the_hub_moves_on(name, tiny_hub, home):
    line = f"{line_of(name, 'lab')} data.test=none optim.schedule=constant train.eval_every=2"
    raytrain(f"{line} train.steps=2 --name first")
    assert recorded("first", KEYS[name]) == {OLD}

    publish(tiny_hub, NEW, shift=0.01)
    shutil.rmtree(home / "cache")  # as on another node
    raytrain("resume first train.steps=4")
    raytrain(f"submit --config {folder('first')}/config.yaml --name again")
    assert_same_bits("first", "again")
    raytrain(f"{line} train.steps=4 --name later")
    assert recorded("later", KEYS[name]) == {NEW}
    assert any(not weights("later")[key].equal(each) for key, each in weights("first").items())


def test_a_run_that_recorded_no_commit_is_not_given_one_and_a_wrong_one_is_named():
    raytrain(f"{line_of('t5', 'lab')} --name run")
    config = folder("run") / "config.yaml"
    config.write_text(config.read_text().replace(f"  revision: {OLD}\n", ""))
    raytrain("resume run train.steps=4")
    assert recorded("run", ["revision"]) == {None}
    refused(f"{line_of('t5', 'lab')} model.revision=v9", "model.name=lab/t5 at revision v9")
