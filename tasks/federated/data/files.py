"""The files behind a cache entry: noticing changed images, and telling what was used."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from raytrain.data.folders import entries
from raytrain.data.splits import SPLITS
from raytrain.data.usage import Usage, account, is_media, looks_like_data
from raytrain.errors import UsageError
from raytrain.storage import cache
from raytrain.system.memory import free_memory

from ..config import LabelledData
from .readers.images import is_image
from .readers.source import Files, Found, Source

MEDIA = "media.json"


def _stamp(media: Iterable[Path]) -> str:
    """It covers all images of their folders, as one that was missing may have come."""
    folders = filter(Path.is_dir, sorted({file.parent for file in media}))
    return cache.digest(
        cache.stamps(f for each in folders for f in entries(each)[0] if is_image(f))
    )


def entry(
    root: Path, kind: str, key: object, build: Callable[[Path], Source]
) -> tuple[Path, list[Path]]:
    """Return a cache entry, and the images that its data names.

    Those are known only once the data is read, so an entry whose images have changed leads to the
    key of another.
    """

    free = free_memory()

    def fill(folder: Path) -> None:
        try:
            media = build(folder).media
        except MemoryError:
            raise UsageError(
                f"The data is too large for the {free / 2**30:,.1f} GB of free memory. Use a part "
                "of it, or a larger machine."
            ) from None
        (folder / MEDIA).write_text(json.dumps([_stamp(media), list(map(str, media))]))

    while True:
        folder = cache.entry(root, kind, key, fill)
        then, names = json.loads((folder / MEDIA).read_bytes())
        if (now := _stamp(media := list(map(Path, names)))) == then:
            return folder, media
        cache.release(folder)
        key = key, now


def usage(
    path: Path, found: Found, used: Files, also: Sequence[Path], data: LabelledData | None
) -> Usage:
    """`also` are further files that were read, such as the images that a table names."""
    used = dict(sorted(used.items(), key=lambda pair: (*SPLITS, pair[0]).index(pair[0])))
    of_splits = {file for each in found.splits.values() for file in each}
    others = [file for file in also if file not in of_splits]
    named = {"images": list(filter(is_image, others))}
    named["also"] = [file for file in others if not is_image(file)]
    if not is_image(found.files[0]):
        return account(path, {**used, **named}, data)
    # Under this name, an image called test.png is not taken for a test set.
    named |= {f"{split} images": files for split, files in used.items()}
    return account(path, named, data, is_data=lambda f: looks_like_data(f) or is_media(f))
