"""What travels with a job: this raytrain as it would be installed, and a few named files."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata, resources
from pathlib import Path

PARTS = ("raytrain", "raytrain.tasks", "raytrain.tune_spaces", "raytrain.cluster")
"""In a checkout these are four folders, of which Ray's own upload would find only the first."""


def _ignored(folder: str, names: list[str]) -> list[str]:
    """Leave out caches, and whatever else a developer keeps beside the code."""
    kept = (".py", ".yaml", ".j2", ".typed")
    return [
        name
        for name in names
        if name[0] == "."
        or name == "__pycache__"
        or not (name.endswith(kept) or Path(folder, name).is_dir())
    ]


@contextmanager
def staged(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="raytrain-") as name:
        folder = Path(name)
        for part in PARTS:
            source, target = str(resources.files(part)), folder / part.replace(".", "/")
            shutil.copytree(source, target, ignore=_ignored, dirs_exist_ok=True)
        installed = metadata.distribution("raytrain")
        needs = "".join(f"Requires-Dist: {each}\n" for each in installed.requires or [])
        about = f"Metadata-Version: 2.1\nName: raytrain\nVersion: {installed.version}\n{needs}"
        info = f"raytrain-{installed.version}.dist-info"
        files = {
            f"{info}/METADATA": about.encode(),
            f"{info}/entry_points.txt": (installed.read_text("entry_points.txt") or "").encode(),
            **files,
        }
        for file, data in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(data)
        yield folder
