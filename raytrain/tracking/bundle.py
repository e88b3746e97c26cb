"""The code that an exported model carries, and the packages that this code needs."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from raytrain.errors import UsageError
from raytrain.settings import registry
from raytrain.settings.taskfile import Code, dependencies
from raytrain.system import packages
from raytrain.task import AnyTask

SERVING = r"raytrain\.(inference|simple|engine|nn|runs|settings|data|task|config|storage)"
"""The parts of raytrain whose imports a served model needs, beside its task's."""


def _built_in(package: str) -> bool:
    return package.startswith("raytrain.")


def stage(task: AnyTask, target: Path) -> list[Path]:
    """Copy raytrain, and the package of somebody's installed task. No index need have either."""
    packages.copy_raytrain(target)
    if not (_built_in(package := registry.package_of(task)) or registry.code_of(task)):
        packages.copy(package, target)
    return sorted(target.iterdir())


def _loaded(pattern: str) -> Code:
    """Return the source of each imported module of the packages whose names match."""
    code = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if re.match(rf"{pattern}(\.|$)", name) else None
        if file and file.endswith(".py"):
            ending = "/__init__.py" if file.endswith("__init__.py") else ".py"
            code[name.replace(".", "/") + ending] = Path(file).read_bytes()
    return code


def _needed(task: AnyTask) -> set[str]:
    """Within its functions, raytrain's own code imports only extras, which `requires` names."""
    package = registry.package_of(task)
    code = registry.code_of(task) or _loaded(re.escape(package))
    names = dependencies(code, nested=not _built_in(package))
    return (names | dependencies(_loaded(SERVING), nested=False)) & sys.modules.keys()


@cache
def _providers(*path: str) -> Mapping[str, list[str]]:
    """Reads every installed package's list of files, so it is done once for each import path."""
    return metadata.packages_distributions()


def requirements(task: AnyTask, more: Sequence[str]) -> list[str]:
    """Pin what the task's code imports, as far as it has done so by now. Answer an input first."""
    names, providers = _needed(task), _providers(*sys.path)
    required = {"mlflow", "pandas", *more, *(p for name in names for p in providers.get(name, ()))}
    pins = set()
    for package in required:
        try:
            version = packages.version(package)
        except metadata.PackageNotFoundError:
            raise UsageError(f"The model requires {package}, which is not installed.") from None
        pins.add(f"{re.sub(r'[-_.]+', '-', package).lower()}=={version}")
    return sorted(pins)
