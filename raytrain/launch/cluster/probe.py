"""What a node finds when it looks at itself. It imports little, since a package may be missing."""

import glob
import os
import platform
import shutil
import socket
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from raytrain.system import requirements


def version(package: str) -> str | None:
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "Ray": version("ray"), "torch": version("torch")}


def unmet() -> list[str]:
    needs = (Requirement(text) for text in metadata.requires("raytrain") or [])
    found = ((need, version(need.name)) for need in needs if not need.marker)
    return [
        f"{need.name}{need.specifier} (it has {there or 'none'})"
        for need, there in found
        if not (there and need.specifier.contains(there, prereleases=True))
    ]


def _sight(text: str) -> str:
    """Describe a file or folder in a way that is the same on all nodes that have the same one."""
    from raytrain.errors import UsageError
    from raytrain.storage import patterns, s3

    try:
        if isinstance(path := patterns.root(s3.parse(text)), s3.S3Path):
            found = s3.filesystem(path).get_file_info(path.key)
            size = found.size if found.is_file else None
            if size is None and not s3.entries(path):
                raise FileNotFoundError
        elif path.is_dir():
            os.scandir(path).close()
            size = None
        else:
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
    except (FileNotFoundError, NotADirectoryError):
        return "nothing"
    except (OSError, UsageError) as error:
        return f"an error ({getattr(error, 'strerror', None) or error})"
    return "a folder" if size is None else f"a file of {size:,} bytes"


def _answer(folder: str, node: str) -> str | None:
    """Answer the driver's file in the storage, and return what stood in the way."""
    from raytrain.errors import UsageError
    from raytrain.storage import paths as root
    from raytrain.storage import s3
    from raytrain.storage.s3_folder import folder_at

    try:
        root.cache().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return f"cannot write its cache, {root.cache()}: {error.strerror}. Set its RAYTRAIN_HOME."
    try:
        if (shared := folder_at(s3.parse(folder))).exists("question"):
            shared.write(node, b"", durable=False)
    except (OSError, UsageError) as error:
        return f"cannot write to the storage: {getattr(error, 'strerror', None) or error}"
    return None


def gpus(advertised: int, idle: bool) -> dict[str, Any]:
    """Have torch find a node's GPUs and, unless other jobs have them, compute on each.

    Its process must end afterwards, to give their memory back.
    """
    import torch

    from raytrain.engine.devices import fault_of, find_gpus

    found = find_gpus()
    problem = None
    if found.usable < advertised:
        problem = found.problem or f"torch {torch.__version__} finds {found.usable}"
    for index in range(advertised if idle and not problem else 0):
        if fault := fault_of(torch.device("cuda", index)):
            problem = f"GPU {index} fails: {fault}"
            break
    return {"gpu_problem": problem, "gpu_name": found.name, "bf16": found.bf16}


def _can_fork() -> bool:
    """Whether `python` is this interpreter, as a fork server's client must be."""
    named, own = Path(shutil.which("python") or ""), Path(sys.executable)
    same = named.parent.resolve() == own.parent.resolve() and named.resolve() == own.resolve()
    return same and sys.platform == "linux"


def look(
    node: str, folder: str, paths: list[str], task: str | None, required: Sequence[str] = ()
) -> dict[str, Any]:
    if home := os.environ.get("RAYTRAIN_USER_HOME"):
        os.environ["HOME"] = home
    found: dict[str, Any] = {"host": socket.gethostname(), "versions": versions(), "unmet": unmet()}
    if task and not metadata.entry_points(group="raytrain.tasks", name=task):
        found["unmet"].append(f"the package that offers task={task}")
    if found["unmet"]:
        return found
    from raytrain.launch.resources import compiler

    found["lacks"] = requirements.unmet(required)
    found["compilers"] = [device for device in ("cpu", "cuda") if compiler(device)]
    found["can_fork"] = _can_fork()
    sights = {path: _sight(path) for path in paths}
    for path in paths:  # a task may take the common start of several files' names
        if sights[path] == "nothing" and "://" not in path:
            akin = sorted(Path(path).parent.glob(f"{glob.escape(Path(path).name)}.*"))
            sights[path] = _sight(str(akin[0])) if akin else "nothing"
    return found | {"paths": sights, "trouble": _answer(folder, node)}
