"""The launcher interface, with a function that is not training."""

import os
from contextlib import closing
from pathlib import Path

import pytest
from harness import until

from raytrain.errors import UsageError
from raytrain.launch.local import LocalLauncher
from raytrain.launch.ray import launcher as ray_launcher
from raytrain.launch.ray.connection import Connection
from raytrain.launch.ray.launcher import RayLauncher
from raytrain.launch.request import Call, LaunchRequest, RayError
from raytrain.launch.resources import Resources

RANKS = """
from raytrain.errors import UsageError

def meet(word, info):
    info.store.set(f"said/{info.rank}", f"{word}{info.rank}")
    return [info.store.get(f"said/{rank}").decode() for rank in range(2)]

def hang(info):
    info.store.get("never")

def refuse(info):
    if info.rank:
        raise UsageError("Rank 1 refuses.")
"""


@pytest.fixture(autouse=True)
def functions(monkeypatch):
    Path("ranked.py").write_text(RANKS)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PYTHONPATH", f"{Path.cwd()}{os.pathsep}{os.environ['PYTHONPATH']}")


def launch(launcher, function, *arguments):
    request = LaunchRequest(Call(f"ranked:{function}", arguments), 2, 1, "cpu")
    assert launcher.reserve(request) == 2
    launcher.start(request)
    return until(launcher.poll)


@pytest.mark.slow
def test_the_local_launcher_runs_every_rank_and_names_the_one_that_fails():
    with closing(LocalLauncher(Resources(2))) as launcher:
        assert launch(launcher, "meet", "é").value == ["é0", "é1"]
    with closing(LocalLauncher(Resources(2))) as launcher:
        launch(launcher, "refuse")
        error = launcher.peer_error()
    assert (type(error), str(error)) == (UsageError, "Rank 1 refuses.")


@pytest.mark.ray
def test_the_ray_launcher_runs_one_request_after_another(monkeypatch):
    with closing(RayLauncher(Resources(2), host := Connection(private=True))) as launcher:
        assert launch(launcher, "meet", "é").value == ["é0", "é1"]
        with pytest.raises(RayError, match="ValueError: math domain error"):
            host.ask(Call("math:sqrt", (-1,)))
        [failed] = launch(launcher, "refuse").heartbeats
        monkeypatch.setattr(ray_launcher, "LEAVE_S", 0.0)
        launcher.start(request := LaunchRequest(Call("ranked:hang"), 2, 1, "cpu"))
        assert until(lambda: launcher.reserve(request)) == 2
        assert not host.alive, "workers that do not leave are ended"
    assert (failed.rank, failed.reason, failed.exit_status) == (1, "Rank 1 refuses.", 2)
