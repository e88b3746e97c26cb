"""The wording of a run's summary, and of a run that is not found."""

from harness import raytrain, refused


def test_one_step_is_singular():
    assert "finished: 1 step on 1 worker" in raytrain("submit task=toy train.steps=1").out


def test_export_says_where_a_clusters_run_is():
    refused("export absent", "--storage", RAYTRAIN_ADDRESS="http://127.0.0.1:1")
    refused("export absent", "`raytrain runs` lists them")
