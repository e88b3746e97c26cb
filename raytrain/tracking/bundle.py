"""The code that an exported or logged model carries, and the packages that this code needs."""

import re
import shlex
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from raytrain.data import corrections
from raytrain.errors import UsageError
from raytrain.runs.exports import IN_EXPORT
from raytrain.settings import registry
from raytrain.settings.imports import dependencies
from raytrain.settings.project import Code, layout_of
from raytrain.system import packages
from raytrain.system import requirements as pip
from raytrain.task import AnyTask

SERVING = r"raytrain\.(inference|simple|engine|nn|runs|settings|data|task|config|storage)"
"""The parts of raytrain whose imports a served model needs, beside its task's."""
SERVING_PACKAGES = (
    *("av", "charset-normalizer", "filelock", "mlflow", "numpy", "packaging", "pandas", "pillow"),
    *("psutil", "pyarrow", "pydantic", "pyyaml", "sacrebleu", "safetensors", "scipy"),
    *("pydantic-core", "sentencepiece", "torch"),
)
"""All that those parts and the built-in tasks may import, apart from extras."""


def _built_in(package: str) -> bool:
    return package.startswith("raytrain.")


def stage(task: AnyTask, target: Path) -> list[Path]:
    """Copy raytrain, and the package of somebody's installed task. No index need have either."""
    packages.copy_raytrain(target)
    if not (_built_in(package := registry.package_of(task)) or registry.code_of(task)):
        packages.copy(package, target)
    return sorted(target.iterdir())


def archive(task_class: str, target: Path) -> None:
    """Like `stage`, into a zip file, for a task that is known only by the name of its class."""
    found = [each for part in packages.PARTS for each in packages.files(part, packages.SHIPPED)]
    package = re.split("[.:]", task_class)[0]
    installed = {
        point.module.split(".")[0] for point in metadata.entry_points(group=registry.GROUP)
    }
    if package in installed - {"raytrain"}:  # a stranger's folder may name any other
        found += packages.files(package)
    with zipfile.ZipFile(
        target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as zipped:
        for file, inner in found:
            zipped.write(file, inner)


def _loaded(pattern: str) -> Code:
    """Return the source of each imported module of the packages whose names match."""
    code = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if re.match(rf"{pattern}(\.|$)", name) else None
        if file and file.endswith(".py"):
            ending = "/__init__.py" if file.endswith("__init__.py") else ".py"
            code[name.replace(".", "/") + ending] = Path(file).read_bytes()
    return code


def imported(task: AnyTask) -> set[str]:
    """Return the packages that a user's task imports. A built-in task's are raytrain's own."""
    package = registry.package_of(task)
    if code := registry.code_of(task):
        return dependencies(code)
    return set() if _built_in(package) else dependencies(_loaded(re.escape(package)))


def _needed(task: AnyTask) -> set[str]:
    """Within its functions, raytrain's own code imports only extras, which `requires` names."""
    package = registry.package_of(task)
    code = registry.code_of(task) or _loaded(re.escape(package))
    names = dependencies(code, nested=not _built_in(package))
    return (names | dependencies(_loaded(SERVING), nested=False)) & sys.modules.keys()


def _declared(lines: Sequence[str]) -> Iterator[str]:
    """Yield the lines that say where a package comes from. A stored wheel is in the export."""
    for line in lines:
        if (path := pip.local_path(line)) is not None:
            folder = Path(path) if line.startswith("-f") else Path(path).parent
            if not line.startswith("-c"):  # versions are pinned anyway
                yield f"--find-links {shlex.quote(str(Path(IN_EXPORT, 'task', folder)))}"
        elif "://" in line or line == "--pre" or line.startswith("--trusted-host"):
            yield line


def _with_declared(pins: dict[str, str], code: Code, versions: Mapping[str, str]) -> list[str]:
    """Add the project's own requirements, at these versions or else those installed."""
    lines = layout_of(code).requirements
    sources = list(dict.fromkeys(_declared(lines)))
    for need in filter(None, map(pip.requirement, lines)):
        need.name = canonicalize_name(need.name)
        with suppress(metadata.PackageNotFoundError):
            version = versions.get(need.name) or packages.version(need.name)
            need.url, need.specifier = None, SpecifierSet(f"=={version}")
        pins[need.name] = need.name if need.url else str(need)
    by_url = set(map(pip.name_of, sources))
    return [*sources, *sorted(pin for name, pin in pins.items() if name not in by_url)]


def requirements(task: AnyTask, more: Sequence[str]) -> list[str]:
    """Pin what the task declares, and what it has imported by now. Answer an input first."""
    pins: dict[str, str] = {}
    for package in {"mlflow", "pandas", *more, *packages.distributions(_needed(task))}:
        try:
            name = canonicalize_name(package)
            pins[name] = f"{name}=={packages.version(package)}"
        except metadata.PackageNotFoundError:
            raise UsageError(f"The model requires {package}, which is not installed.") from None
    return _with_declared(pins, registry.code_of(task), {})


def recorded_requirements(
    provenance: Mapping[str, str], code: Code, more: Sequence[str]
) -> list[str]:
    """Like `requirements`, without the task: a few more packages, at the run's own versions."""
    versions = {
        key.removeprefix("version."): version.partition("+")[0]
        for key, version in provenance.items()
        if key.startswith("version.") and key != corrections.KEY
    }
    pins: dict[str, str] = {}
    for name in map(canonicalize_name, (*SERVING_PACKAGES, *more, *versions)):
        if name not in ("python", "raytrain", "ray"):
            pins[name] = name
            with suppress(metadata.PackageNotFoundError):
                pins[name] = f"{name}=={versions.get(name) or packages.version(name)}"
    return _with_declared(pins, code, versions)
