"""Small projects on the disk, for the tests of what travels with a run."""

import zipfile
from pathlib import Path

SCALED = """
import json
from pathlib import Path

from toy_task import Toy
{top}


class Mine(Toy):
    {declared}

    def loss(self, model, batch):
        total, items = super().loss(model, batch)
        return total * factor(), items
"""
"""The toy task, with its loss scaled by a `factor()` that `top` defines or imports."""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def distribution(name, version, source):
    """Return the files of a one-module distribution, as pip installs them."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])}


def wheel(folder, name, version, source):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(Path(folder, f"{name}-{version}-py3-none-any.whl"), "w") as archive:
        for inner, text in distribution(name, version, source).items():
            archive.writestr(inner, text)
