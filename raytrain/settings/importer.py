"""Importing a stored project's modules, in this process and in those that it starts.

Modules run from memory, so a run keeps the text that it began with. A copy in the cache serves
the declared files, and the processes that `multiprocessing` spawns.
"""

import hashlib
import importlib
import linecache
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from raytrain.settings import opening
from raytrain.settings.project import MANIFEST, OUTSIDE, Code, layout_of, stored
from raytrain.storage import cache as entries
from raytrain.storage import paths
from raytrain.storage.local import Folder, write_files

STUB = f"from {__name__} import enter\n\nenter(__name__, __file__)\n".encode()
"""Stands for each top-level module on `sys.path`, which a spawned process inherits."""
_ON_PATH = re.compile(r"/(code-)?[0-9a-f]{16}/(stubs|versions)$")


def key(file: Path, code: Code) -> str:
    digests = sorted((name, hashlib.sha256(data).hexdigest()) for name, data in code.items())
    return entries.digest(str(file), digests)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="raytrain-")


class Project:
    """One version of a project, as this process runs it."""

    def __init__(self, file: Path, code: Code, entry: Path | None = None) -> None:
        self.file = file
        self.loaded: dict[str, ModuleType] = {}
        """Its modules, while another project's have their names."""
        self.reads = opening.Reads()
        self._take(code, entry)

    def _take(self, code: Code, entry: Path | None) -> None:
        self.code, self.layout = dict(code), (layout := layout_of(code, self.file.name))
        unique = hashlib.sha256(os.fsencode(self.file) + code[layout.task]).hexdigest()[:12]
        self.module = layout.module or f"raytrain_task_{unique}"
        self.modules = {**layout.modules, self.module: layout.task}
        self.tops = {name.partition(".")[0] for name in self.modules}
        self.entry = entry or self._write()
        self.copy = self.entry / "code"
        self._declaring = set(map(self._tree, layout.files))
        self.reads.describe(self.file, layout, self.copy, code.keys())
        _PROJECTS[key(self.file, code)] = self

    def extend(self, code: Code) -> None:
        """Become a larger version, whose further modules have already run from the disk."""
        del _PROJECTS[key(self.file, self.code)]
        FINDER.leave_path()
        self._take(code, None)
        FINDER.join_path()

    def _write(self) -> Path:
        files = {
            "task": os.fsencode(self.file),
            **{f"code/{name}": data for name, data in self.code.items()},
            **{f"stubs/{top}.py": STUB for top in self.tops},
            **{
                f"versions/{top}-0.dist-info/METADATA": f"Name: {top}\nVersion: {number}\n".encode()
                for top, number in self.layout.versions.items()
            },
        }
        name = key(self.file, self.code)
        try:
            return entries.entry(paths.cache(), "code", name, lambda new: write_files(new, files))
        except OSError:  # a served model may have no home that it can write
            write_files(folder := Path(_scratch().name, name), files)
            return folder

    @staticmethod
    def _tree(name: str) -> str:
        return "/".join(name.split("/")[:2]) if name.startswith(f"{OUTSIDE}/") else ""

    def place(self, name: str) -> Path:
        """Return a module's `__file__`: in the copy if files are declared there, else as it was."""
        tree, origin = self._tree(name), self.layout.origin(name, self.file)
        if MANIFEST not in self.code:
            return origin
        known = tree in self.layout.outside if tree else self.file.is_absolute()
        in_place = known and tree not in self._declaring and os.path.isdir(origin.parent)
        return origin if in_place else self.copy / name

    def spec(self, name: str) -> ModuleSpec | None:
        if file := self.modules.get(name):
            loader = _Source(name, self, file)
            return spec_from_file_location(name, loader.path, loader=loader)
        if not (inner := next((each for each in self.modules if each.startswith(f"{name}.")), "")):
            return None
        member = Path(self.modules[inner].removesuffix(".py").removesuffix("/__init__"))
        folder = member.parents[inner.count(".") - name.count(".") - 1]
        loader = _Source(name, self, f"{folder}/__init__.py")
        return spec_from_file_location(name, loader.path, loader=loader)

    def has(self, name: str, module: ModuleType) -> bool:
        """Whether a module that the caller has imported is sure to be the stored one."""
        import psutil

        file, stored_as = getattr(module, "__file__", None), self.modules.get(name)
        if not (file and stored_as and Path(file) == self.place(stored_as)):
            return False
        if not os.path.exists(file) or Path(file).stat().st_ctime > psutil.Process().create_time():
            return False
        return Path(file).read_bytes() == self.code[stored_as]


_PROJECTS: dict[str, Project] = {}


class _Source(SourceFileLoader):
    def __init__(self, module: str, project: Project, name: str) -> None:
        super().__init__(module, str(project.place(name)))
        self.reads, self.source = project.reads, project.code.get(name, b"")
        self.shown = str(project.layout.origin(name, project.file))

    def get_source(self, fullname: str) -> str:
        return self.source.decode("utf-8-sig", errors="replace")

    def get_code(self, fullname: str) -> CodeType:
        # Tracebacks then name the user's file and quote this text, whatever has become of it.
        lines = self.get_source(fullname).splitlines(keepends=True)
        linecache.cache[self.shown] = len(self.source), None, lines, self.shown
        return compile(self.source, self.shown, "exec", dont_inherit=True)


def _pop(tops: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
    return {name: sys.modules.pop(name) for name in names}


class _Finder(MetaPathFinder):
    """Serves the project that was loaded last, as Python serves the modules beside a script."""

    def __init__(self) -> None:
        self.project: Project | None = None
        self._displaced: dict[str, ModuleType] = {}
        self._kept: set[str] = set()

    def join_path(self) -> None:
        if self.project:
            sys.path.insert(0, str(self.project.entry / "stubs"))
            if self.project.layout.versions:  # last, so that an installed one keeps its place
                sys.path.append(str(self.project.entry / "versions"))

    def leave_path(self) -> None:
        """Also remove a parent process's stubs, which would be taken for a user's modules."""
        sys.path[:] = [each for each in sys.path if not _ON_PATH.search(str(each))]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Let imports be looked up as they would be without any project."""
        self.leave_path()
        project, self.project = self.project, None
        try:
            yield
        finally:
            self.project = project
            self.join_path()

    def serve(self, project: Project | None) -> None:
        if project is self.project:
            return
        if before := self.project:
            before.loaded = _pop(before.tops - self._kept)
            sys.modules.update(self._displaced)
            if not before.layout.module and before.module in before.loaded:  # its name is its own
                sys.modules[before.module] = before.loaded[before.module]
        self.leave_path()
        self.project = project
        if not project:
            return
        there = [
            each for each in list(sys.modules.items()) if each[0].split(".")[0] in project.tops
        ]
        stale = {name.split(".")[0] for name, module in there if not project.has(name, module)}
        self._kept = {name.split(".")[0] for name, _ in there} - stale
        self._kept.discard(project.module.split(".")[0])
        self._displaced = _pop(project.tops - self._kept)
        sys.modules.update(project.loaded)
        self.join_path()
        opening.watch(project.reads)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not self.project or name.partition(".")[0] not in self.project.tops:
            return None
        spec = self.project.spec(name)
        if spec and "." not in name and name not in self.project.modules:
            with self.aside():  # a namespace package may have installed parts too
                other = PathFinder.find_spec(name)
                parts = other.submodule_search_locations if other and not other.origin else None
                own = spec.submodule_search_locations or []
                spec.submodule_search_locations = list(dict.fromkeys([*own, *(parts or [])]))
        return spec


FINDER = _Finder()


def serve(file: Path, code: Code) -> Project:
    """Make this version of a project the one that imports find. It runs none of its code."""
    FINDER.serve(project := _PROJECTS.get(key(file, code)) or Project(file, code))
    return project


@contextmanager
def borrowed() -> Iterator[None]:
    """Afterwards the caller has its own modules back, and can edit and reload them."""
    before = FINDER.project
    try:
        yield
    finally:
        FINDER.serve(before)


def enter(name: str, stub: str) -> None:
    """In a spawned process, serve the parent's project, and put its module in the stub's place."""
    entry = Path(stub).parents[1]
    del sys.modules[name]
    file = Path(os.fsdecode((entry / "task").read_bytes()))
    FINDER.serve(Project(file, stored(Folder(entry / "code")), entry))
    importlib.import_module(name)
