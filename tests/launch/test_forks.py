"""The fork server, which stands for Python in Ray."""

import importlib
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

import pytest
from harness import needs, strays, until

from raytrain.launch.ray import fork_client, fork_server, libraries, setup_worker

SCRIPT = """
import atexit, json, os, sys
loaded = sorted({"numpy.random", "plain", "on_gpu", "threaded", "broken"} & set(sys.modules))
import numpy.random
told = [__name__, sys.argv[1:3], os.getcwd(), os.getenv("MINE"), os.getenv("SERVERS"), input()]
found = {"loaded": loaded, "draw": numpy.random.random(), "parent": os.getppid()}
atexit.register(print, json.dumps([told, os.getpgrp(), found | {"set": os.getenv("SET_BY_PLAIN")}]))
"""
MODULES = {
    "plain": "import os; os.environ['SET_BY_PLAIN'] = os.environ['HOME']",
    "on_gpu": "import ctypes; ctypes.CDLL('./driver.so').cuInit(0)",
    "threaded": "import threading; threading.Timer(60, print).start()",
    "broken": "raise RuntimeError",
}
DRIVER = """
static int error = 3;  /* CUDA_ERROR_NOT_INITIALIZED */
int cuInit(unsigned flags) { return error = 0; }
int cuDeviceGetCount(int *count) { return error; }
"""


def end_servers():
    servers = [each for each in strays() if fork_client.SERVER in each.cmdline()]
    for each in servers:
        each.kill()
    until(lambda: not strays())


@pytest.fixture
def python(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        monkeypatch.setenv("SERVERS", "own")
        monkeypatch.setenv("RAYTRAIN_USER_HOME", "/users")
        monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
        for name, code in MODULES.items():
            Path(f"{name}.py").write_text(code)
        yield shlex.split(fork_server.start(Path(scratch), ["numpy.random"]))
        end_servers()


def ask(python, *more, **variables):
    Path("script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
    environment = {"MINE": "é", "PATH": os.environ["PATH"], **variables}
    line = [*python, "script.py", "a b", "--c", *more]
    with subprocess.Popen(line, env=environment, **pipes) as caller:
        told, group, found = json.loads(caller.communicate(b"typed\n")[0])
    assert told == ["__main__", ["a b", "--c"], str(Path.cwd()), "é", None, "typed"]
    assert group == caller.pid
    return found


def test_a_fork_is_like_a_new_python_that_has_its_imports(python):
    one, other = ask(python), ask(python)
    assert one["loaded"] == other["loaded"] == ["numpy.random"]
    assert one["draw"] != other["draw"]


def test_without_its_server_the_script_still_runs(python):
    end_servers()
    assert ask(python)["loaded"] == []


def test_the_server_keeps_no_import_that_starts_cuda_or_a_thread(python):
    """The driver is a stand-in, which answers as CUDA's does before and after cuInit."""
    needs(shutil.which("gcc"), "gcc")
    line = "gcc -shared -fPIC -Wl,-soname,libcuda.so.1 -o driver.so -x c -"
    subprocess.run(line.split(), input=DRIVER.encode(), check=True)
    asking = ask(python, **{fork_server.WANTED: "on_gpu threaded plain broken absent"})
    for found in (asking, ask(python)):
        assert (found["loaded"], found["set"]) == (["numpy.random", "plain"], "/users")


def test_on_a_cluster_each_node_starts_one_server_which_ends_when_it_is_idle():
    Path("hasty.py").write_text("import __main__; __main__.LINGER_S = 0.1")
    address = f"{fork_client.ON_DEMAND}{secrets.token_hex(8)},numpy.random"
    python = [sys.executable, "-I", "-S", fork_client.__file__, address]
    found = [ask(python, f"--node-id={node}", PYTHONPATH=str(Path.cwd())) for node in "aab"]
    assert [each["loaded"] for each in found] == [["numpy.random"]] * 3
    first, again, other = (each["parent"] for each in found)
    assert first == again != other
    for node in "ab":
        ask(python, f"--node-id={node}", **{fork_server.WANTED: "hasty"})
    until(lambda: not strays())


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"env_vars": {"MINE": "a 'b'"}}, "a 'b'"),
        ({"env_vars": {"MINE": "${BASE}/b"}}, "a/b"),
        ({"command_prefix": ["export", "MINE=c", "&&"]}, "c"),
        ({"env_vars": {"MINE": "d"}, "py_executable": None}, "d"),
    ],
)
def test_a_worker_is_set_up_as_rays_own_script_would(context, expected):
    Path("worker.py").write_text("import os, sys; print([os.environ['MINE'], *sys.argv[1:]])")
    told = json.dumps({"py_executable": f"{shlex.quote(sys.executable)} -S", **context})
    line = [sys.executable, setup_worker.__file__, "worker.py", "--x=1 2"]
    line += [setup_worker.CONTEXT + told, setup_worker.PYTHON]
    out = subprocess.check_output(line, env=os.environ | {"BASE": "a"}, text=True)
    assert out == f"{[expected, '--x=1 2']}\n"


def test_a_library_is_left_to_the_workers_if_the_task_has_its_own_or_configures_it(monkeypatch):
    def load(file):
        monkeypatch.setitem(sys.modules, "peft", types.SimpleNamespace(__file__=file))

    monkeypatch.setattr(libraries, "_AT_START", libraries._settings())
    load("/lab/peft/__init__.py")
    assert "peft" not in libraries.in_use()
    load("/env/site-packages/peft/__init__.py")
    assert "peft" in libraries.in_use()
    monkeypatch.setenv("HF_HOME", "/set/by/the/task")
    assert "peft" not in libraries.in_use()


def test_what_the_server_imports_makes_no_thread_that_a_fork_would_need():
    for name in fork_server.ACTORS_IMPORT:
        held = vars(importlib.import_module(name)).values()
        assert not [each for each in held if isinstance(each, threading.Thread)], name
