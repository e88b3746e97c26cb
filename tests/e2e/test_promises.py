"""The four promises, for every task. A new task joins by adding a file to cases/.

A built-in task's small job is that of its selftest.yaml.
"""

from dataclasses import replace
from pathlib import Path

import harness  # noqa: F401 (it says what the fork server loads)
import pytest
import yaml

from raytrain.selftest import cases
from raytrain.settings import registry
from raytrain.testing import Case, Promises

SETTINGS = {name: {"settings": each.settings} for name, each in cases.built_in().items()}
CASES = {
    path.stem: Case(**SETTINGS.get(path.stem, {}) | yaml.safe_load(path.read_text()))
    for path in sorted(Path(__file__).with_name("cases").glob("*.yaml"))
}
CASES["fsdp"] = replace(
    CASES["translation"],
    settings=f"{SETTINGS['translation']['settings']} train.strategy=fsdp",
)


def test_every_task_is_held_to_the_promises():
    assert set(registry.names()) <= {case.task for case in CASES.values()}
    assert all(None not in (case.learns, case.no_dropout) for case in CASES.values())


class TestEveryTask(Promises):
    preload = ()

    @pytest.fixture(params=CASES)
    def case(self, request):
        return CASES[request.param]

    @pytest.fixture
    def blank_store(self, empty_store):
        return empty_store
