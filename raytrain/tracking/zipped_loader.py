"""A logged model's loader module, of which each has a copy. It unpacks the raytrain beside it.

That is one archive because a server takes a request for each file, and raytrain has hundreds.
"""

import atexit
import importlib
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

ARCHIVE = "code/packages.zip"


def _load_pyfunc(path: str) -> Any:
    """`path` is the model's data/model."""
    unpacked = tempfile.mkdtemp(prefix="raytrain-model-")
    atexit.register(shutil.rmtree, unpacked, ignore_errors=True)
    with zipfile.ZipFile(Path(path).parents[1] / ARCHIVE) as archive:
        archive.extractall(unpacked)
    sys.path.insert(0, unpacked)
    return importlib.import_module("raytrain.inference.serving")._load_pyfunc(path)
