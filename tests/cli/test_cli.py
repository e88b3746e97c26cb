"""The commands, as a user or a script sees them."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from harness import (
    BIN,
    curve,
    folder,
    raytrain,
    reach,
    refused,
    saved_steps,
    start,
    start_installed,
    suspended,
)

from raytrain.cli.display.output import printable, size
from raytrain.cli.main import run
from raytrain.errors import UsageError
from raytrain.launch import openmp
from raytrain.launch.resources import cores, place
from raytrain.runs.run import FORMAT
from raytrain.settings import registry

JOB = "submit task=toy train.steps=14"


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from raytrain.cli.main import cli, run\n"
        "for name in cli.commands: assert run([name, '--help']) == 0\n"
        "assert not {'torch', 'ray', 'mlflow', 'numpy', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("train task=toy", "`raytrain submit`"),
        ("submit task=toy --lr 0.1", "optim.lr=VALUE"),
        ("tune --task toy", ": task=VALUE"),
        ("submit task=toy --train.epochs=3", "train.epochs=VALUE"),
        ("submit task=toy --worker 2", "--workers"),
        ("evaluate run --dataset x", "'--data'"),
        ("submit toy", "task=toy?"),
        ("submit task=toy job.yaml", "--config job.yaml?"),
        ("submit task=toy 'my own data.csv'", "data.path='my own data.csv'?"),
        ("submit data.path=my own data.csv seed=1", "data.path='my own data.csv'"),
        ("evaluate run 'my own data.csv'", "--data 'my own data.csv'?"),
        ("submit task=toy train.epoch=1", "`raytrain tasks toy`"),
    ],
)
def test_another_tool_s_habit_is_told_what_to_type(line, remedy, capsys):
    Path("my own data.csv").touch()
    assert run(shlex.split(line)) == 2
    assert remedy in capsys.readouterr().err


def test_beside_other_work_threads_spin_only_briefly(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": "active"})
    monkeypatch.setattr(openmp, "cores", os.cpu_count)
    endless = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        openmp.shorten_if_busy()
        as_told, os.environ = os.environ, {}
        openmp.shorten_if_busy()
        other.kill()
    assert (as_told, os.environ) == ({"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "1000"})


def test_sizes_have_three_digits_and_no_exponent():
    assert [size(each) for each in (999, 999_400, 999_600)] == ["999 B", "999 kB", "1 MB"]


def test_no_summary_in_the_help_is_cut_short(capsys):
    assert run(["--help"]) == 0
    assert "..." not in capsys.readouterr().out.partition("Commands:")[2]


@pytest.mark.slow
def test_json_is_all_of_stdout_and_has_the_contract_s_keys():
    result = raytrain(f"{JOB} --name run --json", TOY_FAULT="chatter:0:2")
    summary = result.json
    assert "the toy is chatty" in result.err
    fixed = {"run": "run", "task": "toy", "status": "finished", "workers": 1, "steps": 14}
    assert fixed.items() <= summary.items()
    assert summary["examples"] == {"train": 50, "val": 11, "test": 7, "skipped": 0}
    assert summary["path"] == str(folder("run"))
    assert {"best_step", "mlflow_run_id"} <= set(summary)
    assert {"train/loss", "val/loss", "test/loss"} <= set(summary["metrics"])
    assert set(summary["seconds"]) == {"first_step", "train", "evaluate", "total"}
    rate = 100 / summary["seconds"]["train"]
    assert summary["throughput"]["examples_per_s"] == pytest.approx(rate, rel=0.1)
    assert summary.items() <= raytrain("show run --json").json.items()


def test_a_dry_run_prints_a_config_and_the_plan_and_starts_nothing():
    out = raytrain("submit task=toy train.epochs=2 --workers 64 train.device=cpu --dry-run").out
    assert yaml.safe_load(out)["train"]["micro_batches"] == 64
    assert "50 train, 11 val, 7 test" in out
    assert "14 steps in batches of 8 (7 an epoch), on 64 workers" in out
    assert "Only 8 of 64 workers" in out
    Path("c.yaml").write_bytes(out.replace("\n", "\r\n").encode("utf-16"))
    plan = raytrain("submit --config c.yaml train.epochs=3 --dry-run --json").json
    assert (plan["steps"], plan["workers"], plan["config"]["train"]["micro_batches"]) == (21, 1, 64)
    assert not list(folder("").iterdir())


def test_a_config_may_be_a_pipe():
    os.mkfifo("pipe")
    command = start("submit --config pipe --dry-run --json")
    Path("pipe").write_text("task: toy\ntrain.steps: 3\n")
    assert command.wait().expect(0).json["steps"] == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.epoch=1", "Did you mean train.epochs?"),
        ("--config absent.yaml", "absent.yaml: No such file"),
        ("--config big.yaml", "larger than the limit of 1 MB"),
        ("--config .", "Is a directory"),
        ("--name ../up", "--name"),
        ("--tag a", "KEY=VALUE"),
        ("--tag a@b=1", "--tag 'a@b'"),
        ("--experiment ''", "--experiment"),
        ("--workers 0", "--workers"),
        ("--workers 999999 train.device=cpu", "GB of memory"),
        ("--workers 99 train.device=cuda", "99 GPUs"),
        ("train.monitor=test/loss", "not a validation metric"),
        ("optim.group_lr.haed=1", "body, head, rare"),
        ("optim.schedule=cosine_restarts optim.warmup=2ep", "shorter than optim.cycle"),
    ],
)
def test_a_mistake_exits_2_before_any_worker_starts(arguments, words):
    Path("big.yaml").write_text("# comment\n" * 200_000)
    refused(f"{JOB} {arguments}", words)


def test_under_torchrun_a_mistake_is_told_once():
    assert refused(f"{JOB} seed=x", "seed='x'", ranks=2).count("Error") == 1
    refused(f"{JOB} --workers 3", "torchrun started 2", ranks=2)


def test_workers_get_a_gpu_each_or_a_share_of_the_cores():
    train = registry.configure({"task": "vqa"}).config.train
    assert place(train, 2, 2, gpus=4).device == "cuda"
    with pytest.raises(UsageError, match=r"8 GPUs, and this machine has 4\. Use --workers 4"):
        place(train, 8, 8, gpus=4)
    assert place(train, 1, 1, gpus=0).threads == cores()
    crowded = place(train, cores() + 1, cores() + 1, gpus=0)
    assert (crowded.device, crowded.threads) == ("cpu", 1)
    assert "oversubscribed" in crowded.warnings[0]


def test_tasks_lists_tasks_and_settings():
    assert "Answer questions about videos" in raytrain("tasks").out
    listed = {each["key"]: each for each in raytrain("tasks vqa --json").json["settings"]}
    assert listed["train.batch_size"]["default"] == 64
    assert listed["data.on_bad"]["choices"] == ["error", "skip"]
    text = raytrain("tasks vqa").out
    assert all(key in text for key in listed)
    listed = {each["key"]: each for each in raytrain("tasks translation --json").json["settings"]}
    assert listed["model.layers"]["default"] == 4, "that of real data, and not the sample's"
    assert listed["data.path"]["default"] is None
    refused("tasks vga", "Did you mean vqa?")


def test_a_run_is_named_by_name_prefix_or_path(tmp_path):
    assert "no runs yet" in raytrain("runs").out
    for name in ("alpha", "alpha2", "beta"):
        raytrain(f"{JOB} --name {name}")
    assert [each["run"] for each in raytrain("runs --json").json] == ["alpha", "alpha2", "beta"]
    shutil.move(folder("beta"), tmp_path / "away")
    for reference, name in (("alpha", "alpha"), ("../away", "away"), (folder("alpha2"), "alpha2")):
        assert raytrain(f"show {reference} --json").json["run"] == name
    refused("show al", "several runs", "alpha2")
    refused("logs alpah", "Did you mean alpha?")
    raytrain("resume ../away train.steps=20")
    raytrain("clean alpha --yes")
    assert raytrain("show al --json").json["run"] == "alpha2"


def test_logs_follow_a_run_to_its_end():
    command = start(f"{JOB} train.steps=40 --name run", TOY_FAULT="freeze:0:3")
    command.wait_for(lambda: suspended(command.pid))
    assert raytrain("show run --json").json["status"] == "running"
    following = start("logs run -f")
    following.wait_for(lambda: "step 2  loss" in following.text("out"))
    os.kill(command.pid, signal.SIGCONT)
    out = following.wait().expect(0).out
    command.wait().expect(0)
    assert out == raytrain("logs run").out
    assert out.count("  loss ") == 40
    assert out.endswith("run finished.\n")
    entries = raytrain("logs run --json").json
    assert {each["step"]: each["train/loss"] for each in entries if "train/loss" in each} == curve(
        "run"
    )
    assert "not running" in raytrain("stop run").out


def test_clean_shows_first_and_never_touches_a_running_run(home):
    raytrain(f"{JOB} train.epochs=1 train.steps=28 data.sizes=9,9,9 --name done")
    raytrain(f"{JOB} --name bad", status=1, TOY_FAULT="bug:0:3")
    command = start(f"{JOB} train.steps=9999 --name live", TOY_SLEEP=0.05)
    reach(command, "live", 2)
    for name in ("bad", "live"):
        (folder(name) / ".partial-x").write_text("x")
    before = sorted(home.glob("*/*"))
    assert sorted(each["kind"] for each in raytrain("clean --json").json) == ["cache", "leftover"]
    assert "Nothing was removed" in raytrain("clean bad done").out
    assert sorted(home.glob("*/*")) == before
    refused("clean live done --yes", "live is running")

    raytrain("clean --yes")
    assert [(folder(name) / ".partial-x").exists() for name in ("bad", "live")] == [False, True]
    assert len(list(home.glob("cache/toy-*"))) == 1
    best = raytrain("show done --json").json["best_step"]
    raytrain("clean --failed --checkpoints --yes")
    assert saved_steps("done") == sorted({best, 28})
    assert sorted(path.name for path in folder("").iterdir()) == ["done", "live"]
    os.kill(command.pid, signal.SIGTERM)
    command.wait().expect(143)


def test_a_terminal_gets_a_live_bar_and_a_pipe_plain_lines(store):
    assert "\x1b" not in raytrain(JOB, tracked=True).out
    leader, follower = pty.openpty()
    process = subprocess.Popen(
        [BIN / "raytrain", *JOB.split(), "train.steps=60"],
        stdout=follower,
        stderr=follower,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120", "TOY_SLEEP": "0.04"},
    )
    os.close(follower)
    screen = b""
    with suppress(OSError), os.fdopen(leader, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            screen += chunk
    assert process.wait() == 0
    for words in (b"Training", b"/60", b"s left", b"finished: 60 steps", b"raytrain ui"):
        assert words in screen


def test_a_closed_pipe_does_not_end_the_run(store):
    arguments = [BIN / "raytrain", *JOB.split(), "--name", "run"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert raytrain("show run --json").json["status"] == "finished"


def test_a_locale_without_a_user_s_letters_is_no_error():
    line = f"{JOB} model.name=字 --dry-run"
    assert "\\u5b57" in start_installed(line, PYTHONIOENCODING="latin-1").wait().expect(0).out


def test_users_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\r\x9bé\tb\n") == "a\\x1b[2J\\r\\x9bé\tb\n"


STORED = Path(__file__).parents[1] / "stored"


def test_a_run_stored_in_format_1_opens_whole_and_goes_on(store):
    """stored/format-1 was written by release 0.1.0, and must never be written again."""
    shutil.copytree(STORED / "format-1", folder("old"))
    shutil.copytree(STORED / "format-1-data", "data")
    summary = raytrain("show old --json").json
    assert (summary["status"], summary["steps"], summary["examples"]["train"]) == (
        "finished",
        6,
        16,
    )
    assert "test/accuracy" in summary["metrics"]
    assert "step 6" in raytrain("logs old").out
    [sent] = raytrain("sync old --json").json
    assert len(store.get_metric_history(sent["mlflow_run_id"], "train/loss")) == 6

    raytrain("resume old data.path=data train.steps=9")
    expected = json.loads((STORED / "format-1-next-losses.json").read_text())
    assert [curve("old")[step] for step in (7, 8, 9)] == pytest.approx(expected, abs=1e-4)


def test_a_newer_format_is_refused():
    raytrain(f"{JOB} --name run")
    file = folder("run") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": FORMAT + 1, "novel": 1}))
    for command in ("show", "resume", "logs", "sync", "clean --yes"):
        refused(f"{command} run", f"has format {FORMAT + 1}", "Upgrade raytrain")
    result = raytrain("runs --json")
    assert (result.json, f"has format {FORMAT + 1}" in result.err) == ([], True)
