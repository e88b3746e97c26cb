"""Which code ran: versions and commits, as MLflow tags."""

import getpass
import inspect
import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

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
    for point in metadata.entry_points(group="raytrain.tasks", name=task.config.task):
        origin = json.loads((point.dist and point.dist.read_text("direct_url.json")) or "{}")
        if commit := origin.get("vcs_info", {}).get("commit_id"):
            return {"mlflow.source.git.commit": commit}
    return {}


def provenance(task: AnyTask) -> dict[str, str]:
    tags = {"version.python": platform.python_version(), "mlflow.source.name": "raytrain"}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    with suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return tags | _commit(task)
