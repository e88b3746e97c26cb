"""Somebody else's run is safe to read."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
from harness import checkpoint, folder, raytrain, refused
from record_kit import JOB, edit, in_mlflow, listener, mine

SECRET = "the user's own secret"


@pytest.fixture
def secret():
    (file := Path("secret.txt").absolute()).write_text(SECRET)
    return file


def linked(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target)


def test_no_command_sends_to_a_store_that_only_the_folder_names():
    raytrain(f"{mine()} --name run")
    with listener() as server:
        stated = json.dumps({"store": server.uri, "settled": 0})
        for line, status in {
            **dict.fromkeys(("show run", "logs run", "stop run", "runs"), 0),
            **dict.fromkeys(("sync run", "sync", "export run --register model"), 2),
            "resume run train.steps=13": 0,
        }.items():
            (folder("run") / "tracking.json").write_text(stated)
            result = raytrain(line, status=status, tracked=True, MLFLOW_TRACKING_TOKEN="token")
            assert not server.requests, line
            assert f"MLFLOW_TRACKING_URI={server.uri} raytrain sync run" in result.out + result.err
        raytrain("sync run", status=1, MLFLOW_TRACKING_URI=server.uri)
        server.requests.clear()
        raytrain("sync run", status=1)
        assert server.requests, "the home remembers a store that its user has set"


def test_nor_is_a_database_made_where_the_folder_says(tmp_path):
    raytrain(f"{JOB} --name run")
    (folder("run") / "tracking.json").write_text(json.dumps({"store": f"sqlite:///{tmp_path}/a/b"}))
    raytrain("show run", tracked=True)
    assert not (tmp_path / "a").exists()


def test_no_linked_file_reaches_the_user_s_own_store(store, home, secret):
    summary = raytrain(f"{mine()} --name run --json").json
    weights = checkpoint("run", summary["best_step"]) / "model.safetensors"
    for path in (weights, *map(folder("run").joinpath, ("assets/a", "reports/b", "code/c.py"))):
        linked(path, secret)
    err = raytrain("sync run").err
    sent = [file for file in (home / "artifacts").rglob("*") if file.is_file()]
    assert not [file for file in sent if SECRET.encode() in file.read_bytes()]
    assert {"facts.json", "mine.py", "config.yaml"} <= {file.name for file in sent}
    assert "assets/a is a link out of" in err
    assert in_mlflow(store).info.status == "FINISHED"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("logs/workers.log", "logs run --raw"),
        ("events.jsonl", "resume run train.steps=40"),
        ("assets/note.txt", "evaluate run"),
    ],
)
def test_a_linked_file_is_neither_read_nor_written(name, line, secret):
    raytrain(f"{JOB} --name run")
    (folder("run") / name).parent.mkdir(exist_ok=True)
    linked(folder("run") / name, secret)
    result = raytrain(line, status=2)
    assert f"{name} is a link out of" in result.err
    assert SECRET not in result.out + result.err
    assert secret.read_text() == SECRET


def test_nothing_is_removed_through_a_link_and_a_run_may_itself_be_one(tmp_path):
    for name in ("run", "other"):
        raytrain(f"{JOB} --name {name}")
    folder("other").symlink_to(folder("other").rename(tmp_path / "scratch"))
    (folder("other") / "assets/again.txt").symlink_to("note.txt")
    raytrain("evaluate other")
    before = sorted(folder("other").glob("checkpoints/*"))
    linked(folder("run") / "checkpoints", tmp_path / "scratch/checkpoints")
    refused("clean run --checkpoints --yes", "checkpoints is a link out of")
    assert sorted(folder("other").glob("checkpoints/*")) == before


@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_names_no_file_outside(secret, absolute):
    raytrain(f"{JOB} --name run")
    file = checkpoint("run") / "manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["sha256"]
    name = str(secret) if absolute else "../../../../../work/secret.txt"
    digest = hashlib.sha256(SECRET.encode()).hexdigest()
    manifest["files"][name] = {"bytes": len(SECRET), "sha256": digest}
    file.write_text(json.dumps(manifest))
    edit(file, sha256=hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest())
    assert "leads out of" in raytrain("resume run train.steps=40").out


def test_reading_runs_none_of_a_folder_s_code():
    line = mine(more="import os\nif 'MARK' in os.environ: open(os.environ['MARK'], 'w')\n")
    for seed in (0, 1):
        raytrain(f"{line} seed={seed} --name run{seed}")
    config = folder("run0") / "config.yaml"
    config.write_text(re.sub("  patience: .*\n", "", config.read_text()))  # as if it were newer
    for line in ("show", "logs", "stop", "compare run1", "clean", f"{JOB} train.init_from="):
        status = 2 if "init_from" in line else 0  # which has no tensor that fits
        raytrain(f"{line}{' ' * (not status)}run0", status=status, MARK="ran")
        assert not Path("ran").exists(), line
    assert "±" in raytrain("compare run0 run1").out
    raytrain("evaluate run0", MARK="ran")
    assert Path("ran").exists()


def test_a_known_store_s_name_cannot_hide_another_host():
    raytrain(f"{JOB} --name run")
    with listener() as known, listener() as other:
        raytrain("sync run", status=1, MLFLOW_TRACKING_URI=known.uri)
        disguised = f"{other.uri}?@{known.uri.removeprefix('http://')}"
        (folder("run") / "tracking.json").write_text(json.dumps({"store": disguised}))
        raytrain("sync run", status=1)
        assert not other.requests
