"""The files that a task opens: a declared one is its stored copy, and an undeclared one is named.

A path from `__file__` leads into the copy by itself. For others, such as `open("labels.json")`,
Python's file functions are wrapped: changing the folder would hide the user's data.
"""

import errno
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, update_wrapper
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from raytrain.settings.project import OUTSIDE, Layout
from raytrain.storage import paths

WRAPPED = {
    **{"builtins": ("open",), "io": ("open",), "os": ("stat", "lstat", "listdir", "scandir")},
    "numpy.lib._datasource": ("open",),  # for np.loadtxt, which keeps the `open` that it found
}
CALLERS = ("raytrain.engine", "raytrain.simple")
"""These call a library's data set, which may hold a relative path, with no user's code between."""
MOST_NAMED = 5
DECLARE = "Declare it in the task's class"
OR_DATA = "If it is data, name it or its folder by data.path."
_MISSING_FILE = re.compile(r"No such file|FileNotFoundError|Not found: \"|does not exist")


class Reads:
    """What one project declares, and what it has read beside that."""

    def __init__(self) -> None:
        self.data: set[str] = set()
        """What its settings name, which is not expected to travel."""
        self.undeclared: dict[str, Path] = {}
        """By the file or the folder to declare."""
        self.written: set[str] = set()

    def describe(self, file: Path, layout: Layout, copy: Path, names: Collection[str]) -> None:
        self.file, self.layout, self.copy = file, layout, copy
        self.stored = {os.path.abspath(layout.origin(name, file)) for name in names}  # noqa: PTH100
        declared = [
            each for name in layout.files for each in (Path(name), *Path(name).parents[:-1])
        ]
        self.origins = {str(layout.origin(str(name), file)): str(name) for name in declared}
        self.beside = {os.path.relpath(n, Path(layout.task).parent): str(n) for n in declared}
        self.whole = {*layout.files, *(str(n) for n in declared if _within(str(n), layout.folders))}
        self.last_parts = {name.name for name in declared}
        self.roots = [str(layout.origin("", file).absolute()), *layout.outside.values(), str(copy)]

    def copy_of(self, path: str) -> str | None:
        """Return the stored file or folder that a path stands for."""
        relative = os.path.relpath(path)
        name = self.layout.relative.get(relative) or self.origins.get(os.path.normpath(path))
        if name not in self.whole:  # a folder may hold data too, and a namesake may be meant
            name = None if os.access(path, os.F_OK) else name or self.beside.get(relative)
        return name and str(self.copy / name)

    def pattern(self, path: Path) -> str:
        """Return how `files` would name a file."""
        layout = self.layout
        if path.is_relative_to(self.copy):
            path = layout.origin(str(path.relative_to(self.copy)), self.file)
        for entry, place in layout.outside.items():
            if path.is_relative_to(place):
                return str(Path(entry, path.relative_to(place)).relative_to(OUTSIDE))
        return os.path.relpath(path, self.file.parent)

    def warning(self, path: Path) -> str:
        return (
            f"The task reads {path}, which is not stored with the run and will not reach a cluster "
            f'or an export. {DECLARE}: files = ["{self.pattern(path)}"]. {OR_DATA}'
        )

    def warnings(self) -> list[str]:
        unstored = (path for path in self.undeclared.values() if str(path) not in self.stored)
        return [self.warning(path) for path in unstored if not _within(str(path), self.data)]

    def check(self, given: str, full: str) -> None:
        """Note an undeclared file. One that is missing gets an error that says so."""
        if full in self.stored:
            name = self.origins.get(full)
            if name and not (os.path.isfile(full) and _same(Path(full), self.copy / name)):
                raise OSError(
                    errno.ESTALE,
                    "A library opens the original, which differs from the run's copy. Give it "
                    f'Path(__file__).parent / "{self.pattern(Path(full))}"',
                    given,
                )
        elif not os.path.lexists(full):
            pattern = self.pattern(Path(full)) if _within(full, self.roots) else given
            told = (
                f'No such file in the stored project. {DECLARE}: files = ["{pattern}"]. {OR_DATA}'
            )
            raise FileNotFoundError(errno.ENOENT, told.removesuffix("."), given)
        elif not _within(full, [str(self.copy)]) and len(self.undeclared) < MOST_NAMED:
            first = re.sub(r"^((\.\./)*[^/]+).*", r"\1", self.pattern(Path(full)))
            if first not in self.undeclared:
                self.undeclared[first] = Path(full)
                for listener in _listeners:
                    listener(self.warning(Path(full)))


_listeners: list[Callable[[str], object]] = []
_latest: list[Reads] = []
_declaring: list[Reads] = []


def _same(one: Path, other: Path) -> bool:
    return one.read_bytes() == other.read_bytes()


def _within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _caller(relative: bool) -> Reads | None:
    """Return the project whose code asks. raytrain's own requests are no project's.

    A `relative` path is not one of raytrain's, so then the search goes on through its frames.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if isinstance(reads := getattr(frame.f_globals.get("__loader__"), "reads", None), Reads):
            return reads
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("raytrain.") and frame.f_code is not _redirected.__code__:
            if not relative or module.startswith("raytrain.settings"):
                return None
            if module.startswith(CALLERS):
                return _latest[0]
        frame = frame.f_back
    return None


def _redirected(function: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    if given and isinstance(given[0], str | Path) and options.get("dir_fd") is None:
        path = str(given[0])
        last = path.rstrip("/").rpartition("/")[2]
        if any(last in each.last_parts for each in _declaring):
            mode = given[1] if len(given) > 1 else options.get("mode", "r")
            reads = None if set(str(mode)) & set("wax+") else _caller(not path.startswith("/"))
            given = ((reads and reads.copy_of(path)) or given[0], *given[1:])
    return function(*given, **options)


class _Wrapped(partial[Any]):
    """Like a built-in function, it is pickled by its name and never becomes a method."""

    __qualname__: str

    def __get__(self, instance: object, owner: object = None) -> "_Wrapped":
        return self

    def __reduce__(self) -> Any:
        return self.__qualname__


@cache
def _wrap() -> None:
    for name, functions in WRAPPED.items():
        module = pkgutil.resolve_name(name)
        for function in functions:
            new = update_wrapper(_Wrapped(_redirected, old := getattr(module, function)), old)
            new.__module__ = name
            setattr(module, function, new)
            for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if old in able:
                    able.add(new)


@cache
def _foreign(home: str | None) -> list[str]:
    """Folders that a project's own may hold, and whose files are not the user's."""
    return [sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), str(paths.home())]


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    # Without a mode it is `os.open`, whose path may count from another folder.
    if event != "open" or isinstance(arguments[0], int) or arguments[1] is None:
        return
    if not (reads := _caller(relative=False)):
        return
    full = os.path.abspath(given := os.fsdecode(arguments[0]))  # noqa: PTH100 (it folds `..`)
    if arguments[2] & (os.O_WRONLY | os.O_RDWR):
        reads.written.add(full)
        return
    if full in reads.written or _within(full, reads.data):
        return
    if not _within(full, [str(reads.copy)]):
        near = not given.startswith("/") or _within(full, reads.roots)
        foreign = "/site-packages/" in full or _within(full, _foreign(os.getenv("RAYTRAIN_HOME")))
        if foreign or not near:
            return
    if full.endswith(".pyc"):
        with suppress(ValueError, FileNotFoundError):
            reads.check(given, source_from_cache(full))
    else:
        reads.check(given, full)


def watch(reads: Reads) -> None:
    """From now on, follow what this project's code opens."""
    if not _latest:
        sys.addaudithook(_audit)
    _latest[:] = [reads]
    if reads.layout.files and reads not in _declaring:
        _declaring.append(reads)
        _wrap()


@contextmanager
def reported_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Pass on a warning whenever a task reads an undeclared file for the first time."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def remedy(error: str) -> str:
    """Return a line to add to an error of a task's code that may come of something left behind."""
    if missing := re.findall(r"ModuleNotFoundError: No module named '([\w.]+)'", error):
        return (
            f'\nIf {missing[-1]} is from an index, add it to `requirements = ["…"]` in the '
            f'task\'s class. If it is your own, add files = ["{missing[-1].replace(".", "/")}.py"].'
        )
    if _MISSING_FILE.search(error) and DECLARE not in error:
        return f'\nOnly declared files travel with a run. {DECLARE}: files = ["NAME"]. {OR_DATA}'
    return ""
