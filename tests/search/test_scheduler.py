"""A search's decisions, with real trials that run in this process, one after another."""

import time
from dataclasses import replace
from pathlib import Path

import pytest
from harness import Quiet, curve, folder, raytrain, refused

from raytrain.driver.plan import Labels, new_metadata
from raytrain.driver.supervisor import Supervisor
from raytrain.launch.local import LocalLauncher
from raytrain.launch.resources import Resources
from raytrain.runs.run import RunDir
from raytrain.search.ranking import describe
from raytrain.search.record import CUT, SPEC, Search
from raytrain.search.report.reporter import SearchReporter
from raytrain.search.request import gather
from raytrain.search.scheduler import TrialScheduler
from raytrain.settings.resolve import parse_overrides
from raytrain.tuning import validate
from raytrain.tuning.submit import search_result
from raytrain.tuning.trial import TrialRun
from raytrain.tuning.tuner import _asha


def create(line, **options):
    request = gather({}, None, parse_overrides(f"task=toy {line}".split()))
    labels = Labels()
    spec, first = validate.validate_search(
        request, validate.Options(**options), labels, Resources(), Quiet()
    )
    identity = replace(new_metadata(first, labels, {}), kind="search")
    state, more = first.state(time.time()), {SPEC: spec.encoded()}
    return Search(RunDir.create(folder("s"), identity, first.task.config, {}, state, more))


def carry_out(scheduler, order, cut=False):
    def on_pause(count):
        if cut:
            scheduler.search.end(order.trial.name, CUT)
        elif scheduler.spec.scheduler == "asha":
            trial.resume()

    trial = TrialRun(Search(scheduler.search.run), order, on_pause)
    trial.train(LocalLauncher(Resources()))
    scheduler.done(order.trial, None)


def run_all(search, cut=lambda order: False):
    scheduler = TrialScheduler(search)
    for order in scheduler.jobs():
        carry_out(scheduler, order, cut(order))
    return describe(search.run)


def test_a_combination_that_cannot_run_is_recorded_and_never_wins():
    line = "optim.schedule=grid:constant,milestones train.epochs=1"
    summary = run_all(create(line))
    assert [each["status"] for each in summary["trials"]] == ["finished", "failed"]
    assert "optim.milestones go together" in summary["trials"][1]["reason"]
    assert summary["best"]["run"] == "s-001"


def test_a_trial_that_diverges_after_the_best_score_does_not_win(monkeypatch):
    scheduler = TrialScheduler(create("optim.lr=grid:1e-5,2e-2 train.epochs=3 train.monitor=fit"))
    for order in scheduler.jobs():
        monkeypatch.setenv("TOY_FAULT", "nan:0:20" if order.trial.point == 2 else "none:0:0")
        carry_out(scheduler, order)
    assert max(curve("s-002", "val/fit").values()) > max(curve("s-001", "val/fit").values())
    assert describe(scheduler.search.run)["best"]["run"] == "s-001"


@pytest.mark.parametrize("other", [0, 5])
def test_the_test_split_chooses_nothing(other, monkeypatch):
    monkeypatch.setenv("TOY_TEST_SEED", str(other))
    summary = run_all(create("seed=grid:0,1,2,3 train.epochs=1", test_all=True))
    losses = [each["metrics"]["val/loss"] for each in summary["trials"]]
    assert summary["best"]["params"] == {"seed": losses.index(min(losses))}


def test_a_winner_whose_seeds_were_cut_short_is_trained_to_its_end():
    search = create("optim.lr=grid:1e-5,2e-2 train.epochs=4", scheduler="asha", seeds=2)
    summary = run_all(search, lambda order: order.trial == ("s-002-s1", 2, 1))
    steps = [(each["steps"], "test/loss" in each["metrics"]) for each in summary["trials"]]
    assert steps == [(28, False), (28, False), (28, True), (28, True)]
    assert "Stopping (ASHA)" in (folder("s-002-s1") / "events.jsonl").read_text()


def test_a_resumed_asha_knows_what_the_earlier_trials_reached():
    search = create("optim.lr=grid:1e-2,2e-2 train.epochs=4", scheduler="asha")
    run_all(search)
    scheduler, newcomer = _asha(TrialScheduler(search)), type("Trial", (), {"trial_id": "new"})
    scheduler.on_trial_add(None, newcomer)
    first, third = (min(curve(f"s-00{n}", "val/loss")[step] for n in (1, 2)) for step in (7, 21))
    assert scheduler.on_trial_result(None, newcomer, {"validations": 1, "cost": first}) != "STOP"
    assert (
        scheduler.on_trial_result(None, newcomer, {"validations": 3, "cost": third + 9}) == "STOP"
    )


def test_the_time_limit_stops_a_trial_and_starts_no_other(monkeypatch):
    monkeypatch.setenv("TOY_SLEEP", "0.01")
    search = create("optim.lr=uniform:0.01,0.02 train.epochs=1e6", seconds=3600)
    scheduler = TrialScheduler(search)
    orders = scheduler.jobs()
    order = next(orders)
    assert order.deadline == pytest.approx(search.run.state().started + 3600)
    monkeypatch.setattr(TrialRun, "refresh", lambda self, heartbeat: late(self))

    def late(trial):
        if curve("s-001", "val/loss"):
            scheduler.deadline = 1
            trial.job = replace(order, deadline=1)

    carry_out(scheduler, order)
    assert list(orders) == []
    [trial] = describe(search.run)["trials"]
    assert (trial["status"], trial["reason"]) == ("stopped", "Stopped by the search's time limit.")
    assert "is not tested" in search_result(search).reason


@pytest.mark.slow
def test_pbt_s_changed_values_reach_the_optimizer_and_stay_in_range():
    line = "optim.lr=loguniform:1e-5,3e-2 optim.weight_decay=uniform:0,0.1 train.epochs=4"
    search = create(line, scheduler="pbt", trials=4)
    run_all(search)
    changes = [change for each in search.generations() for change in each.items()]
    assert len(changes) == 3
    for name, change in changes:
        step, rate = change["step"], change["params"]["optim.lr"]
        assert 1e-5 <= rate <= 3e-2
        assert curve(name, "train/lr")[step + 1] == curve(name, "setting/optim.lr")[step] == rate
        donor = curve(change["from"])
        assert curve(name)[step + 1] == donor[step + 1]
        assert curve(name)[step + 2] != donor[step + 2]


def test_a_cut_leader_that_diverges_later_gives_way_to_the_next(monkeypatch):
    scheduler = TrialScheduler(create("optim.lr=grid:1e-5,2e-2 train.epochs=3", scheduler="asha"))
    for order in scheduler.jobs():
        monkeypatch.setenv("TOY_FAULT", "nan:0:20" if order.trial.point == 2 else "none:0:0")
        carry_out(scheduler, order, cut=True)
    summary = describe(scheduler.search.run)
    assert [each["status"] for each in summary["trials"]] == ["finished", "failed"]
    assert (scheduler.search.winner(), "test/loss" in summary["best"]["metrics"]) == (1, True)


def test_an_error_before_training_leaves_no_trial_running(monkeypatch):
    scheduler = TrialScheduler(create("optim.lr=grid:1e-2"))
    monkeypatch.setattr(Supervisor, "supervise", lambda *anything: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        carry_out(scheduler, next(scheduler.jobs()))
    assert RunDir(folder("s-001")).state().status == "failed"


@pytest.mark.slow
def test_an_extended_search_records_its_new_winner_and_keeps_its_trials_whole():
    search = create("optim.lr=grid:1e-5,1e-3,2e-2 train.epochs=2", trials=1)
    attempt = search.run.attempts()[-1]
    for points in (1, 3):
        search.spec = replace(search.spec, points=points)
        search.choose(None)
        best = run_all(search)["best"]
        SearchReporter(search, attempt).conclude()
        for key in ("val/loss", "test/loss"):
            assert curve("s", key)[points] == best["metrics"][key]
    refused("clean s-001", "s is running")
    attempt.update(attempt.state(), status="finished")
    refused("clean s-003", "is the winner of s")
    raytrain("clean s-001 --yes")
    search.choose(None)
    assert run_all(search)["trials"][0]["reason"] == "Its folder was removed."
    assert not folder("s-001").exists()


@pytest.mark.parametrize("cut", [True, False])
def test_data_that_changes_before_the_leader_s_last_order_fails_the_search(cut):
    Path("data").write_text("first")
    scheduler = TrialScheduler(
        create("optim.lr=grid:1e-2 data.path=data train.epochs=2", scheduler="asha")
    )
    orders = scheduler.jobs()
    carry_out(scheduler, next(orders), cut)
    Path("data").write_text("second")
    carry_out(scheduler, next(orders))
    assert next(orders, "end") == "end"
    result = search_result(scheduler.search)
    assert (result.exit_status, "has changed" in result.reason) == (1, True)
