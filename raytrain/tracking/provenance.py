"""A run's provenance: package versions, the git commit and a digest of the code."""

import getpass
import hashlib
import inspect
import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from raytrain.data import corrections
from raytrain.runs.run import INSTALLED
from raytrain.settings import registry, taskfile
from raytrain.task import AnyTask

PACKAGES = ("raytrain", "torch", "ray", "mlflow", "numpy", "pyarrow")


def _git(folder: Path, *arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()
    return None


def _commit(task: AnyTask) -> dict[str, str]:
    """The commit of the task's code: of its checkout, or of the git URL it was installed from."""
    file = Path(inspect.getfile(type(task)))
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
    """Digest an installed task's package, or what a file task imports from a working copy."""
    code = registry.code_of(task)
    names = taskfile.dependencies(code) if code else {registry.package_of(task)}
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


def provenance(task: AnyTask) -> dict[str, str]:
    tags = {"version.python": platform.python_version(), "mlflow.source.name": "raytrain"}
    tags[corrections.KEY] = str(corrections.VERSION)
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    with suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return tags | _commit(task) | _installed(task)
