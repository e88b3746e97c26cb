"""The supervisor's decisions, with a worker in this process."""

import threading

import pytest
from forked import NoWriter
from harness import until

import raytrain
from raytrain.driver import launchers, supervisor, watchdog
from raytrain.launch.local import LocalLauncher
from raytrain.launch.request import LaunchResult
from raytrain.runs.attempt import BY_COMMAND, Attempt


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    monkeypatch.setattr(supervisor, "Writer", NoWriter)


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
    assert raytrain.submit("toy", {"train.steps": 2}, quiet=True).status == status


def test_a_run_outlasts_failed_reads_of_its_storage(monkeypatch):
    failures, heartbeats = [OSError("unreachable")] * 3, Attempt.heartbeats

    def flaky(attempt):
        if failures:
            raise failures.pop()
        return heartbeats(attempt)

    monkeypatch.setattr(Attempt, "heartbeats", flaky)
    monkeypatch.setenv("TOY_SLEEP", "0.1")
    monkeypatch.setattr(LocalLauncher, "wait", lambda self, seconds: None)
    assert raytrain.submit("toy", {"train.steps": 3}, quiet=True).status == "finished"
    assert not failures


def test_a_worker_that_was_only_slow_does_not_train_on_after_its_timeout(monkeypatch):
    def impatient(self, heartbeats, elapsed):
        return heartbeats and watchdog.RunResult("failed", "It hung.", 1)

    monkeypatch.setattr(watchdog.Watchdog, "check", impatient)
    with pytest.raises(raytrain.RunFailedError, match="It hung"):
        raytrain.submit("toy", {"train.steps": 10**9, "data.val": "none"}, quiet=True)
    until(lambda: "worker" not in [each.name for each in threading.enumerate()])
