"""A run's provenance: package versions, the git commit and a digest of the code."""

import getpass
import hashlib
import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import canonicalize_name

from raytrain.data import corrections
from raytrain.runs.run import INSTALLED
from raytrain.settings import imports, project, registry
from raytrain.system import packages, requirements
from raytrain.task import AnyTask
from raytrain.tracking import bundle

PACKAGES = ("raytrain", "torch", "ray", "mlflow", "numpy", "pyarrow")
COMMIT = ("mlflow.source.git.commit", "code.uncommitted_changes")


def _git(folder: Path, *arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()
    return None


def _commit(task: AnyTask) -> dict[str, str]:
    """The commit of the task's code: of its checkout, or of the git URL it was installed from."""
    file = registry.file_of(task)
    if _git(file.parent, "ls-files", file.name) and (
        head := _git(file.parent, "rev-parse", "HEAD")
    ):
        dirty = bool(_git(file.parent, "status", "--porcelain", "--untracked-files=no"))
        return {"mlflow.source.git.commit": head, "code.uncommitted_changes": str(dirty).lower()}
    for point in metadata.entry_points(group=registry.GROUP, name=task.config.task):
        origin = json.loads((point.dist and point.dist.read_text("direct_url.json")) or "{}")
        if commit := origin.get("vcs_info", {}).get("commit_id"):
            return {"mlflow.source.git.commit": commit}
    return {}


def _installed(task: AnyTask) -> dict[str, str]:
    """Digest an installed task's package, or the working copies that a project leaves behind."""
    code = registry.code_of(task)
    names = imports.dependencies(code) if code else {registry.package_of(task)}
    files: list[Path] = []
    for name in sorted(names):
        with suppress(ImportError, ValueError):
            spec = find_spec(name)
            places = spec.submodule_search_locations or [spec.origin or ""] if spec else []
            for place in map(Path, filter(None, places)):
                if not (code and {"site-packages", "dist-packages"} & set(place.parts)):
                    files += sorted(place.rglob("*.py")) if place.is_dir() else [place]
    digest = hashlib.sha256()
    for file in files:
        with suppress(OSError):
            digest.update(file.read_bytes())
    return {INSTALLED: digest.hexdigest()[:8]} if files else {}


def imported_versions(task: AnyTask) -> dict[str, str]:
    """Return the version of each distribution that a user's task imports or requires, as tags."""
    lines = project.layout_of(registry.code_of(task)).requirements
    names = {*packages.distributions(bundle.imported(task)), *map(requirements.name_of, lines)}
    tags = {}
    for name in sorted(filter(None, names)):
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{canonicalize_name(name)}"] = metadata.version(name)
    return tags


def provenance(task: AnyTask) -> dict[str, str]:
    tags = {"version.python": platform.python_version(), "mlflow.source.name": "raytrain"}
    tags[corrections.KEY] = str(corrections.VERSION)
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    with suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return tags | imported_versions(task) | _commit(task) | _installed(task)
