"""The raytrain commands in each page's code blocks run, in order, in a folder of that page's own.

A command runs as it is shown, but for what `shortened` does to one that trains. RUN stands for the
latest run. The files that it names come from manual_files.py, or from a block of the page that
starts with the name. One that cannot run here must be in `ELSEWHERE`.
"""

import json
import os
import re
import select
import shlex
import socket
from pathlib import Path

import pytest
import torch
from forked import NoWriter
from harness import BIN, FORKS, Result, raytrain, start_installed, until
from manual_files import provide
from manual_pages import PAGES, ROOT, Shown, blocks, commands_in, files_in, keys_in

import raytrain as api
from raytrain.config import fields
from raytrain.driver import supervisor
from raytrain.inference.predict import InferenceModel
from raytrain.runs.home import all_runs
from raytrain.settings import registry

CLUSTER = "launch/cluster/test_cluster.py::test_"
ELSEWHERE = {  # a pattern: why its commands do not run here, and the test that runs their like
    r"raytrain cluster (start|join) ": (
        "need machines",
        f"{CLUSTER}doctor_reduces_across_the_nodes_and_stop_ends_only_its_own",
    ),
    r"RAYTRAIN_ADDRESS=.* doctor$": (
        "needs a cluster",
        f"{CLUSTER}doctor_reduces_across_the_nodes_and_stop_ends_only_its_own",
    ),
    r"RAYTRAIN_ADDRESS=.* (submit|logs) | submit .*--address ": (
        "need a cluster",
        f"{CLUSTER}a_run_grows_loses_a_node_stops_is_killed_and_is_still_the_local_run",
    ),
    r"raytrain (evaluate|predict) .*--address ": (
        "need a cluster",
        f"{CLUSTER}predict_returns_both_nodes_answers_to_an_uploaded_file_in_order",
    ),
    r"^raytrain submit .*--detach": (
        "leave a queue running",
        "launch/test_queue.py::test_queued_runs_wait_run_as_submitted_and_outlive_the_queue",
    ),
    r"raytrain resume .*--storage s3://": (
        "needs a bucket",
        "storage/test_s3.py::test_a_killed_run_resumes_from_an_empty_home_with_the_same_bits",
    ),
    r"raytrain selftest": (
        "takes minutes",
        "e2e/test_without_ray.py::test_selftest_passes_alone_and_leaves_nothing",
    ),
    r"raytrain check ": (
        "takes several runs",
        "selftest/test_check.py::test_the_torch_template_passes_and_nothing_is_left",
    ),
    r"raytrain ui$": (
        "serves on a fixed port until it is interrupted",
        "tracking/test_tracking.py::test_ui_serves_the_store_on_loopback",
    ),
}
SETTINGS = {"train.steps": 2, "train.threads": 1}
SMALL = 32
MOST = {"submit": {"--workers": 2}, "tune": {"--trials": 2, "--seeds": 2, "--workers": 1}}
MOST["resume"] = MOST["profile"] = MOST["submit"]
EXPECTED = (  # of a shortened command
    r"Warning: (--trials 2 leaves out some|All points have the same score|2 workers share 1 core)"
)
NETWORK = r"://|\d+\.\d+\.\d+\.\d+|--address|_ADDRESS|raytrain (ui|doctor|cluster)\b"
SHELL = r"^(?!raytrain )|\s[|&<>]|[;$]"


def elsewhere(shown):
    return [pattern for pattern in ELSEWHERE if re.search(pattern, str(shown))]


def shortened(words):
    """Return the words of a command that trains briefly, and its number of ranks.

    It takes two steps on one thread, and a built-in task's run has a small sample and a narrow
    model. A search tries two points, one at a time. A run's several workers become two, started as
    torchrun would, which spares Ray's start.
    """
    command, words = words[0], list(words)
    if command not in MOST:
        return words, 1
    if command == "tune":
        words += ["--parallel", "1"] + ["--trials", "2"] * ("--trials" not in words)
    for option, most in MOST[command].items():
        if option in words:
            place = words.index(option) + 1
            words[place] = str(min(most, int(words[place].partition(":")[0])))
    given = dict(word.split("=", 1) for word in words if "=" in word)
    if command != "resume":
        words += [f"{key}={value}" for key, value in SETTINGS.items()]
    elif given.keys() & {"train.steps", "train.epochs"}:
        words.append("train.steps=4")
    if command in ("submit", "profile") and given.get("task") in registry.names():
        keys = [key for key, _ in fields(registry.load(given["task"]).settings)]
        small = [key for key in keys if key.startswith("data.sample_") or key == "model.width"]
        words += [f"{key}={SMALL}" for key in small if key not in given]
    return words, int(words[words.index("--workers") + 1]) if "--workers" in words else 1


def run(shown):
    line = shown.line
    only_writes = line.startswith("raytrain cluster init ") and not re.search(SHELL, line)
    if shown.exports or (re.search(NETWORK, line) and not only_writes):
        pytest.fail(f"`{shown}` may reach the network, so it is not run. Put it in ELSEWHERE.")
    if re.search(r"\bRUN\b", line):
        latest = [each.name for each in all_runs()[0] if not each.identity.parent]
        assert latest, f"no run comes before `{shown}`"
        line = re.sub(r"\bRUN\b", latest[-1], line)
    words = shlex.split(line)
    provide(word.rpartition("=")[2] for word in words)
    if not re.search(SHELL, line):
        words, ranks = shortened([os.path.expanduser(word) for word in words[1:]])
        return raytrain(shlex.join(words), ranks=ranks)
    assert not set(words) & set(MOST), f"`{shown}` needs a shell, and so cannot be shortened"
    shell = ("bash", "-e", "-o", "pipefail", "-c")
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return start_installed(shlex.quote(line), program=shell, PATH=path).wait().expect(0)


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    if isinstance(value, list):
        return [type(each) for each in value]
    return type(value)


def outline(line):
    """Return JSON without its values, or a line without its figures and its run's name."""
    if line.startswith("{") and line.endswith("}"):
        return shape(json.loads(line))
    return re.sub(r"-[0-9a-f]{4}\b|\d[\d.,hms]*", "#", " ".join(line.split()))


def check(shown, result):
    said = re.sub(EXPECTED, "", f"{result.out}\n{result.err}")
    assert not re.search(r'Traceback|Warning|WARN|Error|"(error|warning)":', said), said
    printed = iter(map(outline, result.out.splitlines()))
    for line in shown.output:
        # The machine's cores and speed decide whether these two are printed.
        if line not in ("", "…") and not re.search(r"\(oversubscribed\)|examples/s .* left$", line):
            assert outline(line) in printed, f"`{line}` is missing or out of order in\n{result.out}"


def check_keys(text):
    """A search's page lists only the keys that it adds to a run's."""
    listed = keys_in(text) | keys_in((ROOT / "docs/training.md").read_text())
    assert {key for each in raytrain("runs --json").json for key in each} == listed


def check_requests(text):
    """The records that `curl` sends get answers. tracking/test_export.py has MLflow's server."""
    for _, body in blocks(text):
        for model, sent in re.findall(r"models serve -m (\S+).*? -d '(.*?)'", body, re.DOTALL):
            records = json.loads(sent)["dataframe_records"]
            answers = InferenceModel.load(model).predict(records)
            assert len(answers) == len(records)
            assert not [each for each in answers if each.keys() & {"error", "warning", "fallback"}]


def pages():
    for page in PAGES:
        if here := [each.line for each in commands_in(page.read_text()) if not elsewhere(each)]:
            marks = [pytest.mark.ray] * any(line.startswith("raytrain tune") for line in here)
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages()))
def test_the_commands_of_a_page_run(page, tmp_path, monkeypatch):
    for name in ("RAYTRAIN_ADDRESS", "RAYTRAIN_STORAGE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAYTRAIN_HOME", str(tmp_path / ".raytrain"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    text = page.read_text()
    for name, body in files_in(text).items():
        assert not re.search(NETWORK, body), f"{name} may lead a command to the network"
        Path(name).write_text(body)
        provide(body.split())
    for shown in commands_in(text):
        if not elsewhere(shown):
            print(f"$ {shown}")  # pytest shows this after a failure
            check(shown, run(shown))
    for each in all_runs()[0]:
        assert each.state().status == "finished", each.name
    if keys_in(text):
        check_keys(text)
    check_requests(text)


def notebook(environment, folder, code):
    """In a fork, like a command, and with a search shortened like one."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    supervisor.Writer, tune = NoWriter, api.tune
    api.tune = lambda task, settings, **options: tune(
        task, settings | SETTINGS, **options | {"trials": 2, "parallel": 1}
    )
    exec(code, names := {})
    assert [len(answer["items"]) for answer in names["answers"]] == [3, 3]
    assert isinstance(names["model"].module, torch.nn.Module)


@pytest.mark.ray
def test_the_python_page_runs():
    text = (ROOT / "docs/python.md").read_text()
    code = "".join(body for language, body in blocks(text) if language == "python")
    process = FORKS.Process(target=notebook, args=(dict(os.environ), Path.cwd(), code))
    process.start()
    until(lambda: process.exitcode is not None)
    assert process.exitcode == 0
    assert {each.identity.kind for each in all_runs()[0]} == {"run", "search"}


def test_each_exception_is_needed_and_names_a_real_test():
    shown = [each for page in PAGES for each in commands_in(page.read_text())]
    assert {pattern for each in shown for pattern in elsewhere(each)} == set(ELSEWHERE)
    for _, test in ELSEWHERE.values():
        file, name = test.split("::")
        assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text(), test


@pytest.mark.parametrize(
    "line", ["raytrain runs --address {}", "RAYTRAIN_ADDRESS={} raytrain runs"]
)
def test_a_command_with_an_address_fails_and_is_not_run(line):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(pytest.fail.Exception, match="ELSEWHERE"):
            run(Shown(line.format(f"localhost:{server.getsockname()[1]}"), []))
        assert not select.select([server], [], [], 0)[0]


def test_shown_output_may_differ_only_in_its_figures():
    printed = Result(0, 'a-1f2e took 2m41s\nmore\n{"items": ["1", "2"], "score": 0.5}\n', "")
    lines = ["a-77c0 took 3.5s", "…", '{"items": ["8", "9"], "score": 4.0}']
    check(Shown("", [], lines), printed)
    for wrong in (lines[::-1], ["a-1f2e lasted 2m41s"], ['{"items": ["1"], "score": 0.5}']):
        with pytest.raises(AssertionError, match="missing or out of order"):
            check(Shown("", [], wrong), printed)


def test_every_way_to_show_a_command_is_read():
    page = """
```console
$ raytrain tasks   # a comment
raytrain is output here
$ ls
so is this
```
- In a list:
  ```sh
  raytrain submit task=T [--name NAME]
  sbatch raytrain.sbatch ~/raytrain
  echo 1 | raytrain predict \\
      RUN -
  export A=1
  B=2 raytrain runs
  torchrun -m raytrain resume RUN
  ```
```python
raytrain = 1
```
"""
    assert commands_in(page) == [
        Shown("raytrain tasks", [], ["raytrain is output here"]),
        Shown("echo 1 | raytrain predict RUN -", []),
        Shown("B=2 raytrain runs", ["export A=1"]),
        Shown("torchrun -m raytrain resume RUN", ["export A=1"]),
    ]
