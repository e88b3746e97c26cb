"""The launcher interface, with a function that is not training."""

import os
from contextlib import closing
from pathlib import Path

import pytest
from forked import NoWriter
from harness import until

import raytrain
from raytrain.driver import launchers, supervisor
from raytrain.errors import UsageError
from raytrain.launch.local import LocalLauncher
from raytrain.launch.ray.connection import Connection
from raytrain.launch.ray.launcher import RayLauncher
from raytrain.launch.request import Call, LaunchRequest, LaunchResult
from raytrain.launch.resources import Resources
from raytrain.runs.attempt import BY_COMMAND

RANKS = """
from raytrain.errors import UsageError

def meet(word, info):
    info.store.set(f"said/{info.rank}", f"{word}{info.rank}")
    return [info.store.get(f"said/{rank}").decode() for rank in range(2)]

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


def test_the_local_launcher_runs_every_rank_and_names_the_one_that_fails():
    with closing(LocalLauncher(Resources(2))) as launcher:
        assert launch(launcher, "meet", "é").value == ["é0", "é1"]
    with closing(LocalLauncher(Resources(2))) as launcher:
        launch(launcher, "refuse")
        error = launcher.peer_error()
    assert (type(error), str(error)) == (UsageError, "Rank 1 refuses.")


@pytest.mark.ray
def test_the_ray_launcher_runs_one_request_after_another():
    with closing(RayLauncher(Resources(2), Connection(private=True))) as launcher:
        assert launch(launcher, "meet", "é").value == ["é0", "é1"]
        [failed] = launch(launcher, "refuse").heartbeats
    assert (failed.rank, failed.reason, failed.exit_status) == (1, "Rank 1 refuses.", 2)


@pytest.mark.parametrize(("reason", "status"), [("SIGTERM", "finished"), (BY_COMMAND, "stopped")])
def test_a_sigterm_to_the_peers_of_a_dead_rank_does_not_stop_the_run(monkeypatch, reason, status):
    class DiesOnce(LocalLauncher):
        restartable, attempt = True, None

        def start(self, request):
            self.attempt = request.attempt
            if self.attempt.number > 1:
                super().start(request)
            else:
                self.attempt.request_stop(reason)

        def poll(self):
            return super().poll() if self.attempt.number > 1 else LaunchResult(deaths={0: "died"})

    monkeypatch.setattr(launchers, "LocalLauncher", DiesOnce)
    monkeypatch.setattr(supervisor, "Writer", NoWriter)
    assert raytrain.submit("toy", {"train.steps": 2}, quiet=True).status == status
