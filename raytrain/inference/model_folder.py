"""An export in another library's format: a folder of its files, and one that lists them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raytrain import __version__
from raytrain.data import hub
from raytrain.inference.replacing import replacing
from raytrain.runs.run import RunDir

ABOUT = "raytrain.json"
"""Names the run, and lists what the export wrote, since its folder may hold a user's files too."""


def _about(folder: Path) -> dict[str, Any] | None:
    if not (folder / ABOUT).is_file():
        return None
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / ABOUT).read_bytes()))
    return {}


def _move_in(new: Path, target: Path, scratch: Path) -> None:
    """The config goes first and comes last, so that nothing loads a mixture of two exports."""
    names, earlier = sorted(each.name for each in new.iterdir()), []
    with suppress(OSError, ValueError, LookupError, TypeError):
        earlier = list(json.loads((target / ABOUT).read_bytes())["files"])
    old = [each for each in target.iterdir() if each.name in (*names, *earlier)]
    for number, entry in enumerate(sorted(old, key=lambda each: each.name != hub.CONFIG)):
        if entry.name != ABOUT:
            entry.rename(scratch / f"old-{number}")
    for name in sorted(names, key=lambda name: (name != ABOUT, name == hub.CONFIG)):
        (new / name).replace(target / name)


@contextmanager
def new_export(target: Path, form: str) -> Iterator[Path]:
    """Yield the path of a folder to make, which then replaces an earlier export in this format."""

    def is_export(folder: str) -> bool:
        about = _about(Path(folder))
        return about is not None and about.get("format", form) == form

    with replacing(target, is_export, _move_in) as scratch:
        yield scratch / "export"


def describe(folder: Path, form: str, run: RunDir, facts: Mapping[str, Any]) -> None:
    about = {"raytrain": __version__, "format": form, "run": run.name, "task": run.identity.task}
    files = sorted(each.name for each in folder.iterdir())
    own = {"synthetic_data": run.identity.synthetic, **facts, "files": files}
    (folder / ABOUT).write_text(json.dumps(about | own, indent=2))
