"""The working directory of a Ray job: this raytrain as if installed, and a few named files."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from raytrain.storage.local import write_files
from raytrain.system import packages


@contextmanager
def staged(files: Mapping[str, bytes]) -> Iterator[Path]:
    installed = metadata.distribution("raytrain")
    needs = "".join(f"Requires-Dist: {each}\n" for each in installed.requires or [])
    about = f"Metadata-Version: 2.1\nName: raytrain\nVersion: {installed.version}\n{needs}"
    info = f"raytrain-{installed.version}.dist-info"
    dist_info = {
        f"{info}/METADATA": about.encode(),
        f"{info}/entry_points.txt": (installed.read_text("entry_points.txt") or "").encode(),
    }
    with tempfile.TemporaryDirectory(prefix="raytrain-") as name:
        packages.copy_raytrain(folder := Path(name))
        write_files(folder, {**dist_info, **files})
        yield folder
