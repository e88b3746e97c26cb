"""Finding the Parquet files that `Shards` is asked for, on a disk or in S3."""

import os
from pathlib import Path

from raytrain.data.files import by_split, in_folder, matching
from raytrain.data.splits import SPLITS, is_held_out, likely_split
from raytrain.errors import UsageError, quote
from raytrain.storage import download, paths, patterns, s3


def parquet_files(path: Path) -> list[Path]:
    """Return a file, or the Parquet files of a folder or a glob. Spark's `_temporary` has none."""
    above = len(patterns.root(path).parts)
    found = matching(path, download.is_parquet)
    return [f for f in found if not any(part.startswith("_") for part in f.parts[above:-1])]


def _exists(path: Path) -> bool:
    if isinstance(path, s3.S3Path):
        return bool(s3.info(path).type.name != "NotFound")
    return os.path.lexists(path)


def find(path: Path, split: str | None, new: bool = False) -> list[Path]:
    """Return the files in order, as pointers if they are in S3. Only val and test may have none.

    All of some `new` data is to be scored, if it is one file or its names tell of no split.
    """
    if split is None and path.name in SPLITS and not _exists(path):
        path, split = path.parent, path.name
    if split is not None and split not in SPLITS:
        raise UsageError(f"Shards: the split is train, val or test, and not {quote(split)}.")
    local = path
    if isinstance(path, s3.S3Path):
        local = download.data(path, paths.cache(), lambda *_: None, "nothing")
    if not (files := parquet_files(local)):
        raise UsageError(
            f"Shards finds no Parquet file at {path}. For a split that the data lacks, return None."
        )
    root = patterns.folder_of(local)
    if split is None:
        _require_one_split(files, root, path)
        return files
    names = (part for file in files for part in file.relative_to(root).parts)
    if new and (files == [local] or not any(map(likely_split, names))):
        return files
    if files == [local]:
        return files if split == (likely_split(local.name) or "train") else []
    if not patterns.is_pattern(local):
        files = sorted({*in_folder(local, download.is_parquet)} & {*files}) or files
    try:
        found = by_split(files, root, {})
        found = found if "train" in found else by_split(files, root, {}, pattern=True)
    except UsageError as error:
        told = str(error).partition(" Name its files")[0].replace(str(root), str(path))
        raise UsageError(f"{told} Give Shards the folder or a glob of one of them.") from None
    if split == "train" and split not in found:
        raise UsageError(f"Shards finds no training files in {path}, only held-out ones.")
    return found.get(split, [])


def _require_one_split(files: list[Path], root: Path, path: Path) -> None:
    kinds = {any(map(is_held_out, file.relative_to(root).parts)): file for file in files}
    if len(kinds) > 1:
        held, other = (kinds[kind].relative_to(root) for kind in (True, False))
        raise UsageError(
            f"{path} has {held}, which is named like held-out data, beside {other}. Take one split "
            "with Shards(path, split), or give a glob or a list of the files."
        )
