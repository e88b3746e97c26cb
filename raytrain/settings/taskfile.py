"""A task in a user's own file: reading its project, and running its code."""

import ast
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from raytrain.errors import UsageError, listing
from raytrain.settings import importer, imports, opening, own_modules
from raytrain.settings.collect import MAX_BYTES as MAX_BYTES
from raytrain.settings.collect import Declared, collect
from raytrain.settings.importer import Project
from raytrain.settings.project import Code as Code
from raytrain.settings.project import layout_of
from raytrain.system import requirements

_LEARNED: dict[str, Declared] = {}
"""What running each version of a task has shown."""


class LoadError(UsageError):
    """A task's file does not yield a task on this machine."""


def _texts(value: Any) -> list[str] | None:
    """Anything else is no declaration: a task may have a method of that name."""
    if isinstance(value, str | Path):
        return [str(value)]
    return [str(each) for each in value] if isinstance(value, list | tuple | set) else None


def _written(file: Path) -> Declared:
    """Read `files` and `requirements` where the task's class spells them out."""
    body = imports.parse(own_modules.read_source(file)).body
    classes = [each for each in body if isinstance(each, ast.ClassDef) and each.bases]
    tasks: dict[str, ast.ClassDef] = {}
    for each in classes:
        if any("Task" in base or base in tasks for base in map(ast.unparse, each.bases)):
            tasks[each.name] = each
    found = {}
    for line in (line for each in [*tasks.values()] or classes[-1:] for line in each.body):
        match line:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                with suppress(ValueError, TypeError):
                    found[name] = _texts(ast.literal_eval(value or ast.Constant(None)))
    return Declared(found.get("files") or (), found.get("requirements"))


def gather(file: Path, settings: Iterable[object] = ()) -> Code:
    """Read a task's project as far as its text shows it. No code is run."""
    return collect(file, _written(file), settings)


class _Roots(MetaPathFinder):
    """Finds in the project what a task imports as it loads, and its text did not show."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = list(map(str, roots))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = None if path else PathFinder.find_spec(name, self.roots)
        return spec if spec and spec.origin else None


@contextmanager
def _searching(file: Path) -> Iterator[None]:
    root = own_modules.project_root(file)
    sys.meta_path.append(finder := _Roots([file.parent, root, root / "src"]))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _learn(file: Path, code: Code, base: type) -> Declared:
    """Run a task, to see what its class declares and what it imports."""
    project = importer.serve(file, code)
    before = set(sys.modules)
    with _searching(file):
        task = subclass(file, code, base)
    new = sorted(sys.modules.keys() - before)
    places = {}
    for top in (name for name in new if "." not in name and name not in project.tops):
        found = getattr(sys.modules[top], "__dict__", {}).get("__file__")
        if isinstance(found, str) and found.endswith(".py"):
            places[top] = Path(os.path.realpath(found.removesuffix("/__init__.py")))
    files, needs = (_texts(getattr(task, name, None)) for name in ("files", "requirements"))
    return Declared(
        [original(project, each) for each in files or ()],
        needs and [original(project, each) for each in needs],
        new,
        {top: Path(str(place).removesuffix(".py")) for top, place in places.items()},
    )


def read(file: Path, base: type, settings: Iterable[object] = ()) -> Code:
    """Read a task's project as it is now. This runs the task's file, where possible only once."""
    settings, written = list(settings), _written(file)
    code = collect(file, written, settings)
    if learned := _LEARNED.get(key := importer.key(file, code)):
        return collect(file, learned, settings)
    try:
        learned = _learn(file, code, base)
    except LoadError:
        if not written.files:
            raise
        # It may extend sys.path from `__file__`, which finds nothing in the copy.
        learned = _learn(file, code := collect(file, replace(written, files=()), settings), base)
    whole, _LEARNED[key] = collect(file, learned, settings), learned
    if whole != code and not (layout_of(code).files or learned.files):
        importer.serve(file, code).extend(whole)
    return whole


def original(project: Project, text: str) -> str:
    """Return a path that a task has made from `__file__` as the one on the user's own disk."""
    if not text.startswith(f"{project.copy}/"):
        return text
    return str(project.layout.origin(text.removeprefix(f"{project.copy}/"), project.file))


def require(code: Code, file: str, cause: str = "") -> None:
    """Refuse a project whose requirements are not installed here.

    Those that only pyproject.toml lists count when the task has failed, for this `cause`.
    """
    layout = layout_of(code)
    if (cause or not layout.inferred) and (lacking := requirements.unmet(layout.requirements)):
        raise LoadError(
            f"The task {file} requires what this Python, {sys.executable}, lacks:{listing(lacking)}"
            f"\nInstall that with pip. On a cluster, --address does so.{cause}"
        )


def _failure(project: Project, error: BaseException) -> LoadError:
    trace = traceback.TracebackException.from_exception(error)
    ours = (__file__, importer.__file__, opening.__file__, importlib.__file__, "<frozen")
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(ours)]
    text = "".join(trace.format()).rstrip()
    if isinstance(error, ImportError):
        require(project.code, str(project.file), f"\nWithout it, the task does not load: {error}")
    return LoadError(f"The task {project.file} does not load:\n{text}{opening.remedy(text)}")


def _run(project: Project) -> ModuleType:
    try:
        return importlib.import_module(project.module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code: shown as theirs)
        raise _failure(project, error) from None


def subclass(file: Path, code: Code, base: type) -> type:
    """Run a task's code, once for each version of it, and return the subclass that it defines."""
    if layout_of(code, file.name).task not in code:
        raise UsageError(f"The stored code of the task {file.name} is missing.")
    module = _run(project := importer.serve(file, code))
    own = {
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, base) and each.__module__ == module.__name__
    }
    last = [each for each in own if not any(each in other.__mro__[1:] for other in own)]
    if len(last) != 1:
        found = " and ".join(sorted(each.__name__ for each in last)) or "none"
        raise LoadError(f"{file} must define one subclass of {base.__name__}, and has {found}.")
    if inspect.isabstract(last[0]):
        missing = ", ".join(sorted(getattr(last[0], "__abstractmethods__", ())))
        raise LoadError(f"{last[0].__name__} in {file} lacks these methods: {missing}.")
    last[0].__project__ = project  # type: ignore[attr-defined]
    return last[0]


def project_of(task: type) -> Project | None:
    """An installed task has none."""
    return getattr(task, "__project__", None)


def check_complete(task: type, code: Code) -> None:
    """On a cluster: refuse a project that was gathered without running it, and lacks something."""
    layout = layout_of(code)
    needs = [each for each in _texts(getattr(task, "requirements", None)) or () if " " not in each]
    missed = {
        "files": _texts(getattr(task, "files", None)) and not (layout.files or layout.folders),
        "requirements": requirements.unmet(n for n in needs if not n.endswith((".txt", ".toml")))
        and (layout.inferred or not layout.requirements),
    }
    for name in (name for name, lost in missed.items() if lost):
        raise UsageError(
            f"`{name}` of {task.__name__} could not be read on your machine, where the task does "
            "not load. Write it in the task's own class as a plain list of texts."
        )
