import contextlib
import ctypes
import gc
import os
import runpy
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from hypothesis import settings

from raytrain.testing.commands import ELSEWHERE
from raytrain.tracking.store import QUIET, connect, full_uri

SUPPORT = str(Path(__file__).parent / "support")
GIVEN = dict(os.environ)
sys.path.insert(0, SUPPORT)
os.environ.update(QUIET, PYTHONPATH=SUPPORT, GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the same tests on any machine; gpu/ simulates its own
for name in ELSEWHERE:
    os.environ.pop(name, None)
if data := os.environ.get("RAYTRAIN_TEST_DATA"):  # each test works in a folder of its own
    os.environ["RAYTRAIN_TEST_DATA"] = str(Path(data).expanduser().resolve())
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile raytrain again
# Tests share the cores, so an idle thread must sleep, and not spin.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
pytest.register_assert_rewrite("harness")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if sys.platform == "linux":
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: orphans stay in our sight

if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # under nohup, commands would ignore it too

gc.set_threshold(200_000, 50, 50)  # collecting garbage is a third of the time of imports


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Leave out slow tests, and forbid Ray.")
    parser.addoption("--gpu", action="store_true", help="Take real GPUs for the simulated ones.")


def pytest_configure(config):
    if config.getoption("fast"):
        os.environ["PYTHONPATH"] = f"{SUPPORT}/no_ray{os.pathsep}{SUPPORT}"
        runpy.run_path(f"{SUPPORT}/no_ray/sitecustomize.py")
    if config.getoption("gpu") and "REAL_GPUS" not in GIVEN:  # else it is a worker of pytest's
        os.environ["REAL_GPUS"] = GIVEN.get("CUDA_VISIBLE_DEVICES", "0")
    if config.getoption("gpu") and (path := GIVEN.get("PYTHONPATH")):  # a GPU kit installs there
        os.environ["PYTHONPATH"] = f"{SUPPORT}{os.pathsep}{path}"


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    from slow import is_slow

    for item in filter(is_slow, items):
        item.add_marker("slow")
    for marker, wanted in ("slow", not config.option.fast), ("real_gpu", config.option.gpu):
        if not wanted:
            config.hook.pytest_deselected(items=[e for e in items if e.get_closest_marker(marker)])
            items[:] = [each for each in items if not each.get_closest_marker(marker)]


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own RAYTRAIN_HOME and folder, and must leave no process behind."""
    import torch
    from harness import strays

    torch.manual_seed(0)
    for name in ("output", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("RAYTRAIN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TEST_OUTPUT", str(tmp_path / "output"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    deadline = time.monotonic() + 60
    while (left := strays()) and time.monotonic() < deadline:
        time.sleep(0.1)
    described = [repr(process) for process in left]
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert not described, "processes were left behind"
    assert not (tmp_path / "output/started-ray").exists(), (
        "it starts Ray, and lacks the marker `ray`"
    )


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def empty_store(shared_folder):
    file = shared_folder / "store/mlflow.db"
    connect(f"sqlite:///{file}")
    return file


@pytest.fixture
def store(home, empty_store):
    """A client of the home's MLflow store, whose schema is copied to save its slow creation."""
    home.mkdir(exist_ok=True)
    shutil.copy(empty_store, home / "mlflow.db")
    return connect(full_uri(None))


@pytest.fixture(scope="session")
def tiny_hub(shared_folder):
    """A folder of tiny Hugging Face models."""
    from model_zoo import write_hub

    with FileLock(shared_folder / "hub.lock"):
        if not (shared_folder / "hub").exists():
            write_hub(shared_folder / "hub")
    return shared_folder / "hub"


@pytest.fixture(scope="session")
def guard(shared_folder):
    from gpu_kit import build_guard

    return build_guard(shared_folder)


@pytest.fixture
def machine(request):
    """Call it with a number of GPUs. They are simulated, unless pytest has --gpu."""
    from gpu_kit import Machine, RealMachine

    if request.config.option.gpu:
        return RealMachine
    return partial(Machine, request.getfixturevalue("guard"))


@pytest.fixture(scope="module")
def spared():
    """The ids of servers that outlive a test, and so are not its strays; nor is what they start."""
    import harness

    ids, strays = set(), harness.strays

    def others():
        return [each for each in strays() if not ids & {each.pid, *_ancestors(each)}]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "strays", others)
        yield ids


def _ancestors(process):
    try:
        return [parent.pid for parent in process.parents()]
    except psutil.Error:
        return []
