"""Recognising the kind of data at a path."""

from pathlib import Path

from raytrain.data.folders import entries, require_data, tables_among
from raytrain.data.splits import split_of
from raytrain.errors import UsageError, listing

from . import cifar, folders, idx, leaf, sentiment140, snli, table
from .source import Found

FINDERS = (idx.find, cifar.find, snli.find, sentiment140.find, leaf.find, folders.find, table.find)
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_DEPTH = 3


def _refuse_a_lone_test(found: Found, files: list[Path], inner: list[Path]) -> None:
    """A reader takes its only file for training, unaware of tables in other forms or folders."""
    if len(found.files) > 1 or split_of(test := found.files[0]) != "test":
        return
    nearby = tables_among([*files, *(file for each in inner for file in entries(each)[0])])
    if others := [str(file) for file in nearby if split_of(file) != "test"]:
        raise UsageError(
            f"data.path: {test} is named like a test, and these are in another form or folder:"
            f"{listing(others)}\nPut the training file beside it in the same form, or name one "
            "file as data.path."
        )


def locate(path: Path) -> Found:
    """Look at a file or a folder, or into the only folder in it, as archives unpack to."""
    require_data(path)
    if path.name.lower().endswith(ARCHIVES) and path.is_file():
        raise UsageError(f"{path} is an archive. Unpack it, and name its folder as data.path.")
    place = path
    for _ in range(MAX_DEPTH):
        files, inner = entries(place) if place.is_dir() else ([place], [])
        for find in FINDERS:
            if found := find(place, files, inner):
                _refuse_a_lone_test(found, files, inner)
                return found
        if len(inner) != 1:
            break
        place = inner[0]
    raise UsageError(
        f"Found no data in {path}. data.path takes idx files, CIFAR batches, a folder of images "
        "for each class, SNLI, Sentiment140, LEAF JSON, a table, or a folder of tables with train, "
        "val and test in their names. Archives have to be unpacked."
    )
