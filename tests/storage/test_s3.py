"""Runs and data in a real S3 server, without Ray."""

import os
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import free_port, needs, raytrain, refused, results, start, weights
from safetensors.torch import load_file
from servers import KEYS, MAKE_BUCKET, SEAWEED, seaweed
from shard_kit import rows, write_set, write_shard, write_task

import raytrain as api
from raytrain.engine.prepare import prepare
from raytrain.errors import UsageError
from raytrain.launch.ray.env import ray_environment
from raytrain.runs.checkpoints import checkpoints
from raytrain.runs.journal import Tail, curve
from raytrain.runs.run import RunDir
from raytrain.settings import registry
from raytrain.simple import Shards
from raytrain.storage import ranges, s3, s3_folder, segments
from raytrain.storage.local import TEMPORARY
from raytrain.storage.s3_folder import folder_at

JOB = "submit task=toy model.batch_norm=true train.steps=30 checkpoint.every=10"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    needs(SEAWEED, "seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    ports = [free_port() for _ in range(8)]
    settings = {**KEYS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}"}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(seaweed(folder, "127.0.0.1", ports), stdout=log, stderr=log)
    try:
        subprocess.run([sys.executable, "-c", MAKE_BUCKET], env=os.environ | settings, check=True)
        yield process, settings
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def url(server, monkeypatch, spared):
    spared.add(server[0].pid)
    for name, value in server[1].items():
        monkeypatch.setenv(name, value)
    return f"s3://lab/{uuid.uuid4().hex[:8]} é"


@pytest.fixture(params=["disk", "S3"])
def place(request, url, tmp_path):
    found = folder_at(s3.parse(url) if request.param == "S3" else tmp_path / "place")
    found.ensure()
    return found


def test_a_folder_behaves_the_same_in_both_places(place):
    run = place / "run"
    assert (run.exists(), run.names(), run.read("x"), run.read_json("x")) == (False, [], b"", None)
    assert run.create({"a": b"0123", "empty": b"", "sub/b.gz": b"not gzip"})
    assert not run.create({"a": b"other"})
    assert (run.names(), run.files()) == (["a", "empty", "sub"], ["a", "empty", "sub/b.gz"])
    assert (run.read("a", 1, 2), run.read("empty"), run.size()) == (b"12", b"", 12)
    assert run.local("sub/b.gz").read_bytes() == b"not gzip"
    (run / "sub").copy_to(run / "copy")
    assert run.read("copy/b.gz") == b"not gzip"
    with pytest.raises(FileExistsError), (run / "copy").staged() as directory:
        (directory / "c").write_text("c")
    (run / "sub").remove()
    (run / "a").remove()
    assert (run.names(), run.exists("sub"), run.temporaries()) == (["copy", "empty"], False, [])
    run.remove()
    assert (place.names(), run.exists()) == ([], False)


@pytest.mark.parametrize("conditional", [True, False])
def test_of_many_who_create_a_folder_exactly_one_does(place, conditional, monkeypatch):
    if not conditional:  # as on a server that ignores If-None-Match
        monkeypatch.setattr(s3, "put_new", lambda path, data: s3.write(path, data) or True)
    gate = threading.Barrier(6)

    def create(number):
        gate.wait()
        return (place / "one").create({"a": b"%d" % number, "run.json": b"%d" % number})

    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(create, range(6)))
    assert won.count(True) == 1
    assert place.read("one/a") == place.read("one/run.json") == b"%d" % won.index(True)


@pytest.mark.parametrize("names", [("status.json",), ("config.yaml", "run.json")])
def test_a_request_that_outlasts_its_claim_makes_no_second_owner(url, monkeypatch, names):
    folder, won = folder_at(s3.parse(url)) / "one", []
    monkeypatch.setattr(s3_folder, "CLAIM_S", 4)

    def held_up(send):
        def late(*arguments):
            if not won:
                won.append(None)
                won.append(folder.create(dict.fromkeys(names, b"second")))
            return send(*arguments)

        return late

    for name in ("copy", "put_new"):
        monkeypatch.setattr(s3, name, held_up(getattr(s3, name, None)), raising=False)
    assert (folder.create(dict.fromkeys(names, b"first")), won[1]) == (False, True)
    assert folder.exists()
    assert {folder.read(name) for name in names} == {b"second"}


def test_a_journal_is_rewritten_alike_in_both_places(place):
    def line(number):
        return b'{"time": %d}\n' % number

    tail = Tail(place, "m.jsonl")
    for number in (1, 2, 3):
        place.append("m.jsonl", line(number))
    assert len(tail.read()) == 3
    place.rewrite("m.jsonl", line(1))
    for number in (4, 5, 6):
        place.append("m.jsonl", line(number))
    assert ([each["time"] for each in tail.read()], tail.rewritten) == ([1, 4, 5, 6], True)


def test_a_folder_that_a_crash_left_half_filled_is_hidden_and_can_be_removed(url, monkeypatch):
    run, copy = folder_at(s3.parse(url)), s3.copy
    target = run / "checkpoints/step-00000001"
    with monkeypatch.context() as patch:
        patch.setattr(s3, "copy", lambda a, b: 1 / 0 if a.name == "manifest.json" else copy(a, b))
        with pytest.raises(ZeroDivisionError):
            target.create({"manifest.json": b"{}", "model": b"weights"})
    assert f"checkpoints/{target.path.name}/model" in run.files()
    assert (checkpoints(run), target.exists()) == ([], False)
    [temporary] = run.temporaries()
    assert (temporary.path.name, temporary.size()) == (TEMPORARY + target.path.name, 7)
    temporary.remove()
    assert run.files() == []


def test_a_growing_file_keeps_its_order_over_writers_and_segments(url, monkeypatch):
    monkeypatch.setattr(segments, "FULL", 60)
    run = folder_at(s3.parse(url))
    run.write("m.jsonl", b'{"time": 0}\n')  # as in a run that was copied from a disk
    tail = Tail(run, "m.jsonl")
    other = segments.Segments(run.path / "segments/m.jsonl", bytes)
    seen = tail.read()
    for number in range(1, 20):
        line = b'{"time": %d}\n' % number
        other.append(line) if number in (9, 10, 15) else run.append("m.jsonl", line)
        seen += tail.read() if number % 2 else []
    assert [each["time"] for each in seen] == list(range(20))
    assert other.read(0, -1) == run.read("m.jsonl")
    assert 4 < len((run / "segments/m.jsonl").names()) < 10


def test_a_killed_run_resumes_from_an_empty_home_with_the_same_bits(url, tmp_path, monkeypatch):
    raytrain(f"{JOB} --name unbroken", ranks=2)
    run = folder_at(s3.parse(url)) / "runs/run"
    command = start(
        f"{JOB} --name run --storage '{url}'", ranks=2, TOY_SLEEP=0.1, TOY_FAULT="hang:0:26"
    )
    command.wait_for(lambda: max(curve(run, "train/loss"), default=0) > 12)
    for process in command.processes:
        process.kill()
    command.wait()
    expected, last = results("unbroken"), weights("unbroken")

    monkeypatch.setenv("RAYTRAIN_HOME", str(tmp_path / "another"))
    [listed] = raytrain(f"runs --storage '{url}' --json").json
    assert (listed["status"], listed["path"]) == ("failed", f"{url}/runs/run")
    out = raytrain(f"resume run --storage '{url}'", ranks=2).out
    assert "Resuming from the checkpoint" in out
    assert f"raytrain logs run --storage '{url}'" in out
    opened = api.open_run(f"{url}/runs/run")
    assert {key: opened.metrics()[key] for key in expected} == expected
    stored = load_file(checkpoints(run)[0].weights)
    assert all(stored[key].equal(value) for key, value in last.items())

    # A download of the folder is a run like any other, and its weights can start one.
    for name in run.files():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        s3.copy(run.path / name, tmp_path / "copy" / name)
    assert api.open_run(tmp_path / "copy").metrics() == opened.metrics()
    line = f"submit task=toy model.batch_norm=true train.steps=1 'train.init_from={url}/runs/run'"
    assert "Starting from 11 of 11 tensors of s3://" in raytrain(line).out
    raytrain(f"clean run --yes --storage '{url}'")
    assert folder_at(s3.parse(url)).files() == []


def test_stop_saves_a_run_in_s3(url):
    run = folder_at(s3.parse(url)) / "runs/run"
    command = start(f"{JOB} train.steps=9999 --name run", TOY_SLEEP=0.1, RAYTRAIN_STORAGE=url)
    command.wait_for(lambda: curve(run, "train/loss"))
    stopping = start(f"stop run --storage '{url}'")
    command.wait().expect(0)
    stopping.wait().expect(0)
    assert RunDir(run.path).state().status == "stopped"
    assert checkpoints(run)[0].step == max(curve(run, "train/loss"))


def test_a_sharded_run_in_s3_is_forked_there_and_to_a_disk(url):
    line = "submit task=toy train.steps=6 checkpoint.every=3 train.strategy=fsdp --name run"
    raytrain(line, ranks=2, RAYTRAIN_STORAGE=url)
    runs, change = folder_at(s3.parse(url)) / "runs", "--step 3 train.strategy=ddp --workers 1"
    raytrain(f"fork run {change} --name there", RAYTRAIN_STORAGE=url)
    here = raytrain(f"fork '{url}/runs/run' {change} --json").json["path"]
    for fork in (runs / "there", folder_at(Path(here))):
        assert curve(fork, "train/loss") == pytest.approx(curve(runs / "run", "train/loss"))


def test_data_in_s3_is_fetched_once_and_again_when_it_changes(url, home):
    def write(users):
        rows = [f"u{u},i{(u * 7 + k * k) % 23},{k}" for u in range(users) for k in range(12)]
        text = "\n".join(["user,item,timestamp", *rows]).encode()
        folder_at(s3.parse(url)).write("data/ratings.csv", text)
        (home.parent / "work/ratings.csv").write_bytes(text)

    def plan(path):
        return raytrain(f"submit task=recommendation 'data.path={path}' --dry-run --json").json

    write(30)
    there, here = plan(f"{url}/data/ratings.csv"), plan("ratings.csv")
    assert there["config"]["data"]["path"] == f"{url}/data/ratings.csv"
    assert (there["fingerprint"], there["examples"]) == (here["fingerprint"], here["examples"])
    [copy] = home.glob("cache/s3-*/ratings.csv")
    fetched = copy.stat().st_mtime_ns
    out = raytrain(f"submit task=recommendation 'data.path={url}/data/ratings.csv' --dry-run").out
    assert copy.stat().st_mtime_ns == fetched
    assert "cache/s3-" not in out
    write(31)
    assert plan(f"{url}/data/")["examples"]["train"] > there["examples"]["train"]
    assert plan(f"{url}/data/rat*.csv")["examples"] == plan("ratings.csv")["examples"]


def test_a_private_ray_reaches_s3_with_the_user_s_profile(url, tmp_path, monkeypatch):
    folder_at(s3.parse(url)).write("file", b"there")
    (tmp_path / ".aws").mkdir()
    lines = [f"{name.lower()} = {value}" for name, value in KEYS.items()]
    (tmp_path / ".aws/credentials").write_text("\n".join(["[default]", *lines]))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in KEYS:
        monkeypatch.delenv(name)
    code = "import sys; from raytrain.storage import s3\n"
    code += "print(len(s3.entries(s3.parse(sys.argv[1]))))"
    environment = ray_environment(tmp_path / "work", 1)
    done = subprocess.run([sys.executable, "-c", code, url], env=environment, capture_output=True)
    assert done.stdout == b"1\n", done.stderr


def test_trouble_with_s3_is_named_and_no_key_is_shown(url):
    refused(f"submit task=toy 'data.path={url}/none.csv'", f"no file or folder {url}/none.csv")
    refused("submit task=toy --storage s3://absent/x", "Cannot write to s3://absent/x")
    err = refused(f"runs --storage '{url}'", "access is denied", AWS_SECRET_ACCESS_KEY="wr0ng")
    assert "wr0ng" not in err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        refused(
            f"runs --storage '{url}'", f"nothing answers at {nowhere}", AWS_ENDPOINT_URL=nowhere
        )
    for line in ("--storage s3://key:hush@lab/x", "data.path=s3://key:hush@lab/x"):
        assert "hush" not in refused(f"submit task=toy {line}", "cannot hold keys")


@pytest.mark.parametrize("text", ["gs://b/x", "s3://", "s3://lab/../x", "s3://lab/x?region=a"])
def test_other_urls_are_refused(text):
    with pytest.raises(UsageError, match="--storage: "):
        s3.location(text, "--storage")


def upload(folder, url):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        s3.copy(file, s3.parse(f"{url}/{file.relative_to(folder)}"))


def test_shards_are_streamed_by_loader_processes_while_their_parent_uses_s3(url, home):
    write_set()
    upload("data", url)
    readme = "(self.config.data.path / 'README.md').read_text() and "
    write_task(f"{readme}Shards(self.config.data.path / split, transform=self.example)")
    job = "submit task=own.py train.epochs=1 train.eval_every=9 train.shard_cache_gb=1e-5"
    told = raytrain(
        f"{job} 'data.path={url}' train.loaders=2 --storage '{url}-runs' --name far"
    ).out
    assert f"from {url}/data/train-00000-of-00003.parquet and 2 more files" in told
    assert max(file.stat().st_size for file in home.rglob("*.parquet")) < 200
    assert sum(file.stat().st_size for file in home.glob("cache/row-groups-*/[!.]*")) <= 10_000
    raytrain(f"{job} data.path=data train.loaders=0 --name near")
    assert curve(RunDir(s3.parse(f"{url}-runs/runs/far")).folder, "val/loss") == curve(
        RunDir(home / "runs/near").folder, "val/loss"
    )
    scored = raytrain(f"evaluate near --data '{url}' --split val --json").json
    assert scored["examples"]["val"] == 23
    assert not list(home.glob("cache/s3-[!p]*"))


def test_a_torch_task_without_shards_gets_its_parquet_files_whole(url):
    write_set()
    upload("data", url)
    table = (
        "__import__('pyarrow.parquet').parquet.read_table(min(self.config.data.path.glob('*/t*')))"
    )
    write_task(f"{table}.to_pylist() if split == 'train' else None")
    task = registry.configure({"task": "own.py", "data.path": url})
    assert prepare(task, lambda *_: None).examples == {"train": 85, "val": 10, "test": 0}
    write_task(f"(Shards(self.config.data.path / split), {table})[0]")
    with pytest.raises(UsageError, match="stay in S3, where only Shards can read them"):
        prepare(registry.configure({"task": "own.py", "data.path": url}), lambda *_: None)


def test_shards_fetch_only_the_chosen_columns_and_notice_a_change(url, monkeypatch):
    table = rows(0, 30).add_column(1, "unused", [[os.urandom(5000) for _ in range(30)]])
    write_shard("data/train.parquet", table, write_statistics=False)
    upload("data", url)
    fetched, read = [], ranges.read
    monkeypatch.setattr(ranges, "read", lambda *at: fetched.append(at[2] - at[1]) or read(*at))
    shards = Shards(f"{url}/train", columns=["id", "y"])
    assert [shards[number]["id"] for number in range(20)] == list(range(20))
    assert sum(fetched) < 6000
    same_size = Path("data/train.parquet").read_bytes().replace(b"unused", b"UNUSED")
    s3.write(s3.parse(f"{url}/train.parquet"), same_size)
    with pytest.raises(UsageError, match=f"{url}/train.parquet has changed while it was in use"):
        shards[25]
    folder_at(s3.parse(f"{url}/train.parquet")).remove()
    with pytest.raises(UsageError, match="was removed"):
        shards[25]


def test_a_profile_saves_to_the_bucket_and_leaves_only_its_trace_there(url):
    line = f"profile task=toy --steps 2 --storage '{url}' -o '{url}/trace.json.gz' --json"
    assert raytrain(line).json["checkpoint"]["write_s"]
    assert folder_at(s3.parse(url)).files() == ["trace.json.gz"]
