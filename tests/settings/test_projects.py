"""What travels with a task in a file: its own modules, its declared files and its requirements."""

import importlib
import os
import shutil
import sys
from importlib.util import spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import curve, folder, raytrain, refused
from project_kit import SCALED, distribution, wheel, write
from record_kit import mine

from raytrain.errors import UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.launch.cluster import installing
from raytrain.runs import home
from raytrain.settings import collect, importer, project, registry
from raytrain.system import requirements
from raytrain.tracking.export import export
from raytrain.tracking.provenance import imported_versions

pytestmark = pytest.mark.usefixtures("own_imports")
TOY = "_packages/toy_task.py"


@pytest.fixture
def own_imports(monkeypatch):
    # pytest puts each folder of tests on the path, where a text may happen to name a module.
    usual = [p for p in sys.path if Path(p).parent.name != "tests" or Path(p).name == "support"]
    monkeypatch.setattr(sys, "path", usual)
    with importer.borrowed():
        yield


def task_text(top="", declared=""):
    """Its method `value` returns `factor()`."""
    return SCALED.format(top=top, declared=declared) + "\n    def value(self): return factor()\n"


def configured(file="mine.py", **settings):
    return registry.configure({"task": file, **settings})


def elsewhere(task, gone="."):
    """Return the task from what a run would store, on a machine without the originals."""
    code, file = project.portable(registry.code_of(task)), Path(task.config.task)
    for each in Path(gone).iterdir():
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    return registry.load(f"/absent/a/b/c/{file.name}", code)(task.config)


def modules(task):
    return [each for each in project.contents(registry.code_of(task))["modules"] if each != TOY]


SEVEN = "def factor(): return 7"
LAYOUTS = {
    "a task in a package": {
        "pack/sub/mine.py": task_text("from ..parts import factor"),
        **{"pack/__init__.py": "", "pack/sub/__init__.py": "", "pack/parts.py": SEVEN},
    },
    "which imports it, and by its own name": {
        "pack/mine.py": task_text("from pack.parts import factor\nimport yaml; yaml.safe_load"),
        **{"pack/__init__.py": "from .mine import Mine", "pack/parts.py": SEVEN},
    },
    "a package without __init__": {
        "pack/mine.py": task_text("from .parts import factor"),
        "pack/parts.py": SEVEN,
    },
    "the root above": {"jobs/a/mine.py": task_text("from lib.x import factor"), "lib/x.py": SEVEN},
    "src": {
        "jobs/mine.py": task_text("def factor():\n  from lib import x\n  return x.factor()"),
        **{"src/lib/__init__.py": "", "src/lib/x.py": SEVEN},
    },
    "a longer sys.path": {
        "mine.py": task_text(
            "import sys\nsys.path.append(str(Path(__file__).parent / 'third'))\n"
            "from vendored import factor"
        ),
        "third/vendored.py": SEVEN,
    },
    "a computed name": {
        "mine.py": task_text(
            "import importlib\ndef factor(n='b'): return importlib.import_module(f'nets.{n}').N"
        ),
        **{"nets/a.py": "", "nets/b.py": "from .deep.c import N", "nets/deep/c.py": "N = 7"},
    },
    "modules that register themselves": {
        "mine.py": task_text("from zoo import ALL\ndef factor(): return sum(ALL)"),
        "zoo/__init__.py": (
            "import importlib, pkgutil\nALL = []\nfor each in pkgutil.iter_modules(__path__):\n"
            "  importlib.import_module('.' + each.name, __name__)"
        ),
        **{f"zoo/m{n}.py": f"from zoo import ALL\nALL.append({n})" for n in (3, 4)},
    },
    "a star": {
        "mine.py": task_text("from zoo import *\ndef factor(): return a.N"),
        **{"zoo/__init__.py": "__all__ = ['a']", "zoo/a.py": "N = 7"},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tasks_own_modules_travel_and_no_others(layout):
    files = LAYOUTS[layout]
    write({**files, "pyproject.toml": "", "unused.py": "", "pack/yaml.py": "", "lib/unused.py": ""})
    task = configured(next(iter(files)))
    assert (task.value(), modules(task)) == (7, sorted(files))
    assert elsewhere(task).value() == 7


@pytest.mark.parametrize("how", ["PYTHONPATH", "pip install -e"])
def test_so_does_a_working_copy_elsewhere_but_not_an_installed_package(how, tmp_path, monkeypatch):
    library, site = tmp_path / "library", tmp_path / "site"
    init = "from importlib.metadata import version\nfrom importlib.resources import files\n"
    init += "def factor(): return int(version('ours')) + int((files('ours') / 'n.txt').read_text())"
    write({library / "ours/__init__.py": init, library / "ours/n.txt": "4"})
    write({site / name: text for name, text in distribution("theirs", "1", "").items()})
    write({site / "ours-3.dist-info/METADATA": "Name: ours\nVersion: 3\n"})
    spec = spec_from_file_location("ours", library / "ours/__init__.py")
    if how == "PYTHONPATH":
        sys.path.append(str(library))
    else:  # as setuptools does it
        finder = SimpleNamespace(find_spec=lambda name, *_: spec if name == "ours" else None)
        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    sys.path.append(str(site))
    write(
        {"mine.py": task_text("import theirs\nfrom ours import factor", "files = ['ours/*.txt']")}
    )
    task = configured()
    assert modules(task) == ["_packages/ours/__init__.py", "mine.py"]
    assert imported_versions(task)["version.theirs"] == "1"
    shutil.rmtree(library), shutil.rmtree(site / "ours-3.dist-info")
    assert elsewhere(task).value() == 7
    assert str(tmp_path).encode() not in project.portable(registry.code_of(task))[project.MANIFEST]


def test_a_module_that_a_setting_or_a_declared_config_names_travels():
    top = "from importlib import import_module\nfrom toy_task import ToyConfig\n"
    top += "class Settings(ToyConfig):\n  net: str = 'usual'\n"
    top += "def factor(name): return import_module(name).N"
    files = {f"{name}.py": "N = 7" for name in ("usual", "nets/big", "nets/other", "train", "in/b")}
    write({**files, "mine.py": task_text(top, "settings = Settings; files = ['a.yaml']")})
    write({"a.yaml": "_target_: nets.other.N"})
    task = configured(net="nets.big:N", **{"data.path": "train.csv"})
    assert modules(task) == ["mine.py", "nets/big.py", "nets/other.py", "usual.py"]
    assert "in/b.py" in modules(registry.configure({"task": "mine.py"}, None, ["in.b"]))


def test_a_task_runs_once_and_two_versions_keep_their_own_modules():
    once = "import os; os.environ['RAN'] += 'x'"
    lazy = f"{once}\ndef factor():\n  from part import N\n  return N"
    write({"mine.py": task_text(lazy, "files = ['a.txt']"), "part.py": "N = 1", "a.txt": ""})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAN", "")
        code = registry.code_of(first := configured())
        assert (configured().value(), os.environ["RAN"]) == (1, "x")
        write({"part.py": "N = 2"})
        assert configured().value() == 2
        assert registry.configure({"task": first.config.task}, code).value() == 1


def test_a_notebook_trains_with_an_edited_module_and_gets_its_own_back(monkeypatch):
    write({"mine.py": task_text("from edited import factor"), "edited.py": "factor = int"})
    monkeypatch.syspath_prepend(Path.cwd())
    own = importlib.import_module("edited")
    write({"edited.py": SEVEN})
    with importer.borrowed():
        assert configured().value() == 7
    assert importlib.reload(own).factor() == 7
    del sys.modules["edited"]


WAYS = [
    "json.load(open(Path(__file__).parent / 'conf/n.json'))",
    "json.load(open('lab/conf/n.json'))",
    "json.loads(Path('./lab/conf/n.json').resolve().read_text())",
    "int(__import__('numpy').loadtxt('lab/conf/n.json'))",
    "len(list(Path('lab/conf').glob('*.json'))) * 7 * Path('lab/conf/n.json').exists()",
    "__import__('pyarrow').OSFile(str(Path(__file__).parent / 'conf/n.json')).read()[0] - 48",
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("declared", ["['conf']", "[Path(__file__).parent / 'conf']"])
def test_ordinary_code_finds_the_stored_copy_of_a_declared_file(way, declared):
    text = task_text(f"def factor(): return {way}\nEARLY = factor()", f"files = {declared}")
    write({"lab/mine.py": text, "lab/conf/n.json": "7", "lab/conf/.env": "", "lab/other.json": ""})
    task = configured("lab/mine.py")
    assert project.contents(registry.code_of(task))["files"] == ["conf/n.json"]
    write({"lab/conf/n.json": "8", "lab/conf/new.json": "9"})
    assert task.value() == 7
    assert Path("lab/conf/n.json").read_text() == "8", "other code sees the original"
    assert elsewhere(task).value() == 7


def test_data_beside_a_declared_file_stays_where_it_is():
    top = "import os\ndef factor(): return sorted(os.listdir('data'))"
    declared = "files = ['data/*.json']; defaults = {'data.path': Path(__file__).parent / 'data'}"
    write({"mine.py": task_text(top, declared), "data/labels.json": "", "data/rows.csv": ""})
    task = configured()
    assert (task.value(), task.config.data.path) == (
        ["labels.json", "rows.csv"],
        Path.cwd() / "data",
    )


def test_a_library_that_would_read_a_changed_original_is_stopped():
    top = "import io\ndef factor(): return io.FileIO('n.txt').read()"
    write({"mine.py": task_text(top, "files = 'n.txt'"), "n.txt": "7"})
    task = configured()
    write({"n.txt": "8"})
    with pytest.raises(OSError, match=r'differs from the run.*parent / "n.txt"'):
        task.value()


def test_a_run_lists_its_files_and_resumes_with_them_after_the_originals_changed():
    top = "def factor(): return json.load(open('scale.json'))"
    write({"mine.py": task_text(top, "files = ['*.json']"), "scale.json": "2"})
    job = "submit task=mine.py train.log_every=1"
    assert "Stored files: scale.json (1 B)." in raytrain(f"{job} train.steps=6 --name whole").out
    raytrain(f"{job} train.steps=3 --name run")
    write({"scale.json": "3"})
    assert "scale.json has changed" in raytrain("resume run train.steps=6").out
    assert curve("run") == curve("whole")
    shown = raytrain("show run --json").json["project"]
    assert (shown["modules"], shown["files"]) == ([TOY, "mine.py"], ["scale.json"])
    raytrain("resume run train.steps=7 task=mine.py")
    assert (folder("run") / "code/scale.json").read_text() == "3"


def test_an_undeclared_file_is_named_on_the_users_own_machine():
    top = "EARLY = open('early.txt').read()\n"
    top += "def factor(): return json.loads((Path(__file__).parent / 'conf/n.json').read_text())"
    write({"mine.py": task_text(top), "conf/n.json": "2", "early.txt": ""})
    out = raytrain("submit task=mine.py train.steps=3").out
    assert out.count('files = ["conf/n.json"]') == out.count('files = ["early.txt"]') == 1
    write({"mine.py": task_text(top, "files = ['early.txt']")})
    assert 'files = ["conf/n.json"]' in raytrain("submit task=mine.py train.steps=3", status=1).err


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ("files = ['label.json']", "matches nothing.*Did you mean labels.json"),
        ("files = ['big.bin']", r"(?s)the limit is 90 MB.*big.bin: 90 MB"),
        ("requirements = ['absent.txt']", "absent.txt, which cannot be read"),
        ("requirements = ['timm=1']", "'timm=1', which is neither"),
        ("requirements = ['-i https://me:secret@index.invalid']", "has a password in a URL"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, told):
    write({"mine.py": task_text(declared=declared), "labels.json": "", "big.bin": ""})
    os.truncate("big.bin", collect.MAX_BYTES)
    with pytest.raises(UsageError, match=told):
        configured()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_a_process_that_the_task_starts_has_the_stored_project(method):
    top = "import multiprocessing, part\nfrom concurrent.futures import ProcessPoolExecutor\n"
    top += f"def factor():\n  context = multiprocessing.get_context({method!r})\n"
    top += "  with ProcessPoolExecutor(1, context) as pool:\n"
    top += "    return pool.submit(part.read).result() + pool.submit(own).result()\n"
    top += "def own(): return 4"
    part = "def read(): return int(open('n.txt').read())"
    text = f"from raytrain.task import Task\n{top}\nclass Mine(Task):\n  files = ['n.txt']\n"
    text += "  prepare = open = build_model = loss = predict = score = staticmethod(factor)"
    write({"mine.py": text, "part.py": part, "n.txt": "3"})
    assert elsewhere(configured()).score() == 7


def test_a_requirements_file_is_read_as_pip_reads_it():
    main = "# ours\r\n-r more/b.txt\r\nraytrain>=0.1\r\n-e .\r\nnumpy \\\r\n >=2  # why\r\n"
    Path("a.txt").write_bytes(main.encode("utf-16"))
    more = "--find-links='my wheels'\n-r ../a.txt\nwin ; os_name == 'nt'\n"
    more += "./my wheels/x_y-1-py3-none-any.whl"
    write({"more/b.txt": more, "mine.py": task_text(declared="requirements = ['a.txt', 'a>=9']")})
    wheel("more/my wheels", "x_y", "1", "")
    code = registry.code_of(configured())
    lines = project.layout_of(code).requirements
    assert requirements.unmet(lines) == ["x_y (it has none)", "a>=9 (it has none)"]
    there = "file://${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/code/more/my%20wheels"
    assert installing.runtime_env(code, "code")["pip"][:-1] == [
        *(f"-f {there}", "win ; os_name == 'nt'", f"x_y @ {there}/x_y-1-py3-none-any.whl"),
        *("numpy >=2", "a>=9"),
    ]
    assert "more/my wheels/x_y-1-py3-none-any.whl" in code


def test_a_missing_requirement_is_a_clear_error_on_one_machine():
    write({"mine.py": task_text(declared="requirements = ['numpy<1', 'absent-one']")})
    refused("submit task=mine.py", "numpy<1 (it has 2.", "absent-one (it has none)", "with pip")
    write({"pyproject.toml": "[project]\ndependencies = ['absent-two>1', 'unused', 'torch==1']"})
    write({"mine.py": task_text("import absent_two")})
    with pytest.raises(UsageError, match=r"lacks:\n  absent-two>1 \(it has none\)\nInstall"):
        configured()
    assert project.layout_of(registry.read_for_cluster("mine.py", ())[1]).requirements == [
        "absent-two>1"
    ]


def test_an_export_has_the_project_and_a_resume_names_a_new_version(tmp_path):
    def install(version):
        shutil.rmtree(site, ignore_errors=True)
        write({site / name: text for name, text in distribution("tiny", version, "N = 1").items()})

    site = tmp_path / "site"
    install("1.2")
    wheel("lab/wheels", "tiny", "1.2", "N = 1")
    shift = "def shift(): return float(open('shift.txt').read()) + tiny.N"
    write({"lab/__init__.py": "", "lab/parts.py": f"import tiny\n{shift}", "shift.txt": "3"})
    declared = "files = ['../shift.txt']; requirements = ['--no-index', '-f wheels', 'tiny>1']"
    line = mine(
        ('[batch["x"],', '[batch["x"] + shift(),'),
        ("    settings = Settings", f"    settings = Settings; {declared}"),
        more=f"import sys; sys.path.append({str(site)!r})\nfrom .parts import shift",
        name="lab/mine",
    )
    raytrain(f"{line} --name run")
    asked = [{"x": 0.5, "y": 0.1}]
    expected = InferenceModel.load("run").predict(asked)
    shutil.rmtree("lab"), Path("shift.txt").unlink()
    export(home.find("run"), Path("model").absolute())
    assert InferenceModel.load("model").predict(asked) == expected
    pins = Path("model/requirements.txt").read_text().splitlines()
    assert {"--find-links data/model/task/lab/wheels", "tiny==1.2"} <= set(pins)
    assert "--no-index" not in pins and list(Path("model/data/model/task/lab/wheels").iterdir())
    install("1.3")
    told = raytrain("resume run train.steps=13").out
    assert "began with tiny 1.2, which the task uses, and this is 1.3" in told
