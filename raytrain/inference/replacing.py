"""Writing an export beside its place, so that a failure or a kill leaves the earlier one."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from raytrain.errors import UsageError

SCRATCH = ".export-"
MOVING = "moving"
"""In a scratch folder: its export had begun to take the target's place."""


@contextmanager
def scratch_in(target: Path) -> Iterator[Path]:
    """It is locked while in use, which tells it from one that a killed command left."""
    scratch = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=target))
    try:
        with FileLock(scratch / "lock"):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(
    target: Path, is_export: Callable[[str], bool], move_in: Callable[[Path, Path, Path], None]
) -> Iterator[Path]:
    """Yield a scratch folder. Its `export` is then moved in: `move_in(export, target, scratch)`."""
    new = not os.path.exists(target)
    names = os.listdir(target) if os.path.isdir(target) else None  # noqa: PTH208
    left = [target / name for name in names or () if name.startswith(SCRATCH)]
    ours = names is not None and len(names) == len(left)
    if not (new or ours or is_export(str(target)) or any((e / MOVING).exists() for e in left)):
        raise UsageError(
            f"{target} exists, and is not an export in this format. Choose another folder with -o."
        )
    with ExitStack() as stack:
        try:
            target.mkdir(parents=True, exist_ok=True)
            if new:
                stack.callback(_remove_if_empty, target)
            scratch = stack.enter_context(scratch_in(target))
        except OSError as error:
            raise UsageError(f"Cannot write {target}: {error.strerror}.") from None
        yield scratch
        (scratch / MOVING).touch()
        move_in(scratch / "export", target, scratch)
    for old in (each for each in left if not (each.is_symlink() or (each / "lock").is_symlink())):
        with suppress(Timeout, OSError), FileLock(old / "lock", timeout=0):
            shutil.rmtree(old)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
