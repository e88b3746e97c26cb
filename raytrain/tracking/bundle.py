"""The code that an exported model carries, and the packages that this code needs."""

import ast
import importlib
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.task import AnyTask

MAPPED = ("tasks", "tune_spaces", "cluster")
"""Packages that lie apart from raytrain's own folder in an editable install."""
SERVING = (
    "inference",
    "engine",
    "nn",
    "data",
    "runs",
    "settings",
    "storage",
    "simple",
    "task",
    "config",
)
"""The parts of raytrain whose imports a served model needs, beside its task's."""
SHIPPED = (".py", ".yaml", ".j2", ".typed")


def _copy_package(name: str, target: Path, suffixes: Sequence[str] | None = None) -> None:
    module = importlib.import_module(name)
    if not hasattr(module, "__path__"):
        file = Path(module.__file__ or "")
        shutil.copyfile(file, target / file.name)
        return
    for folder in filter(Path.is_dir, map(Path, module.__path__)):
        for file in filter(Path.is_file, folder.rglob("*")):
            inner = file.relative_to(folder)
            hidden = any(part.startswith((".", "__pycache__")) for part in inner.parts)
            if not hidden and (suffixes is None or file.suffix in suffixes):
                copy = target.joinpath(*name.split("."), inner)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def stage(task: AnyTask, target: Path) -> list[Path]:
    """Copy raytrain, and the package of somebody's installed task. No index need have either."""
    target.mkdir()
    for name in ("raytrain", *(f"raytrain.{each}" for each in MAPPED)):
        _copy_package(name, target, SHIPPED)
    package = type(task).__module__.partition(".")[0]
    if package != "raytrain" and not registry.code_of(task):
        _copy_package(package, target)
    return sorted(target.iterdir())


@cache
def _imports(source: bytes, *, anywhere: bool) -> set[str]:
    tree, names = ast.parse(source), set[str]()
    for node in ast.walk(tree) if anywhere else tree.body:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _loaded(*packages: str) -> Iterator[bytes]:
    starts = tuple(f"{name}." for name in packages)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if f"{name}.".startswith(starts) else None
        if file and file.endswith(".py"):
            yield Path(file).read_bytes()


def _needed(task: AnyTask) -> set[str]:
    """Within its functions, raytrain's own code imports only extras, which `requires` names."""
    code, parts = registry.code_of(task), type(task).__module__.split(".")
    ours = [f"raytrain.{each}" for each in SERVING]
    if parts[0] == "raytrain":
        ours, theirs = [*ours, ".".join(parts[:3])], []
    else:
        theirs = list(code.values() or _loaded(parts[0]))
    names = {name for source in _loaded(*ours) for name in _imports(source, anywhere=False)}
    names |= {name for source in theirs for name in _imports(source, anywhere=True)}
    carried = {"raytrain", parts[0], *(Path(name).parts[0].removesuffix(".py") for name in code)}
    return (names & sys.modules.keys()) - carried - sys.stdlib_module_names


@cache
def _providers(*path: str) -> Mapping[str, list[str]]:
    """Reads every installed package's list of files, so it is done once for each import path."""
    return metadata.packages_distributions()


def requirements(task: AnyTask, more: Sequence[str]) -> list[str]:
    """Pin what the task's code imports, as far as it has done so by now. Answer an input first."""
    names, providers = _needed(task), _providers(*sys.path)
    packages = {"mlflow", "pandas", *more, *(p for name in names for p in providers.get(name, ()))}
    pins = set()
    for package in packages:
        try:
            # A label like +cpu is on no public index.
            version = metadata.version(package).partition("+")[0]
        except metadata.PackageNotFoundError:
            raise UsageError(f"The model requires {package}, which is not installed.") from None
        pins.add(f"{re.sub(r'[-_.]+', '-', package).lower()}=={version}")
    return sorted(pins)
