"""The modules and names of release 0.1.0 still import, wherever they have moved."""

import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from raytrain import moved

RELEASED = (Path(__file__).parent / "stored/format-1-names.txt").read_text().splitlines()
PINNED = """
raytrain:submit raytrain:tune raytrain:open_run raytrain:Run raytrain:Model raytrain:RunFailedError
raytrain.task:Task raytrain.task:OnProgress raytrain.simple:TableTask raytrain.config:Config
raytrain.errors:UsageError raytrain.testing:Promises raytrain.testing:Case raytrain.cli.relay:relay
raytrain.engine.update:Update raytrain.engine.update:Outcome raytrain.engine.update:DivergedError
raytrain.engine.group:Group.leader raytrain.engine.group:Group.share raytrain.engine.plan:Slice
raytrain.engine.plan:Plan.slices raytrain.engine.plan:derive_seed raytrain.engine.step:Work
raytrain.engine.step:GradientStep.optimiser raytrain.engine.loading:ahead raytrain.data.cache:entry
raytrain.engine.dropout:Dropout raytrain.engine.largest:largest raytrain.data.tables:read_table
raytrain.data.rows raytrain.data.splits:SPLITS raytrain.data.hub raytrain.engine.served:_load_pyfunc
raytrain.tasks.vqa.task:VideoQA raytrain.tasks.translation.task:Translation
raytrain.tasks.federated.task:Federated raytrain.tasks.recommendation.task:Recommendation
"""


@pytest.mark.parametrize("name", PINNED.split())
def test_a_pinned_name_imports(name):
    assert pkgutil.resolve_name(name) is not None


def test_each_released_name_that_has_a_successor_imports():
    rows = [(import_module(module), names) for module, *names in map(str.split, RELEASED)]
    assert [(each, name) for each, names in rows for name in names if not hasattr(each, name)] == []


def test_each_row_of_the_list_leads_somewhere():
    for old, new in moved.PLACES.items():
        assert import_module(old) is import_module(new) or new.startswith(f"{old}.")
    for module, names in moved.RENAMED.items():
        for old, new in names.items():
            assert getattr(import_module(module), old) is pkgutil.resolve_name(new)


def test_an_old_name_works_as_the_first_import_and_an_unknown_one_fails():
    code = """
from raytrain.data import cache
from raytrain.runs.run import Run, RunDir
import raytrain.storage.cache, sys
assert Run is RunDir and cache is raytrain.storage.cache and "torch" not in sys.modules
from raytrain.runs.run import Absent
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: cannot import name 'Absent'" in done.stderr
