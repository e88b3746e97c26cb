"""Telling an export's folder from a run, without torch."""

import os
from pathlib import Path

from raytrain.runs import home
from raytrain.settings import project
from raytrain.settings.project import Code
from raytrain.storage.local import Folder

ABOUT = "about.json"
IN_EXPORT = "data/model"


def is_export(reference: str) -> bool:
    return os.path.isfile(Path(os.path.expanduser(reference), IN_EXPORT, ABOUT))


def stored_code(reference: str) -> Code:
    """Return the project of a run or an export. An installed task has none."""
    if is_export(reference):
        return project.stored(Folder(Path(os.path.expanduser(reference))) / IN_EXPORT / "task")
    return home.find(reference).code()
