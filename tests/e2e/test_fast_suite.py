"""`make test-fast` leaves out slow tests by what they use, and lets no test start Ray."""

import shutil
from pathlib import Path

from harness import BIN, start_installed

TESTS = """
import pytest
from harness import raytrain

def on_two():
    raytrain("submit task=toy", ranks=2)

@pytest.fixture
def trained():
    on_two()

def test_plain():
    pass

def test_slow_through_a_fixture(trained):
    pass

@pytest.mark.ray
def test_marked():
    pass

def test_unmarked():
    raytrain("submit task=toy train.steps=1 train.restarts=0 --workers 2", status=1)
"""


def test_slow_tests_are_left_out_and_one_that_starts_ray_fails(tmp_path):
    tests = Path(__file__).parents[1]
    shutil.copy(tests / "conftest.py", ".")
    shutil.copytree(tests / "support", "support")
    Path("test_some.py").write_text(TESTS)
    Path("pytest.ini").write_text("[pytest]\nmarkers =\n  ray\n  slow\n")
    line = f"--fast -q --basetemp {tmp_path}/inner test_some.py"
    out = start_installed(line, program=[BIN / "pytest"]).wait().expect(1).out
    assert "2 passed, 2 deselected, 1 error" in out
    assert "teardown of test_unmarked" in out and "it starts Ray" in out
