"""Finding the user's own modules that a task imports: all that is not ordinarily installed."""

import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from packaging.utils import canonicalize_name

from raytrain.errors import UsageError
from raytrain.settings import importer, imports
from raytrain.settings.project import module_name

MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def project_root(file: Path) -> Path:
    """Return the nearest folder that is marked as a project's, or else where the command runs."""
    for folder in file.parents:
        if any(os.path.exists(folder / marker) for marker in MARKERS):
            return folder
    return Path.cwd() if file.is_relative_to(Path.cwd()) else file.parent


@cache
def installed(place: Path) -> bool:
    """Whether a top-level module or package is Python's, or lies where pip has put it."""
    return (
        bool({"site-packages", "dist-packages"} & set(place.parts))
        or place.is_relative_to(sysconfig.get_path("stdlib"))
        or any(place.parent.glob("*.dist-info/RECORD"))
    )


def _compiled(package: Path) -> bool:
    """Such a package was built for this machine, and so counts as installed."""
    return any(package.rglob(f"*{EXTENSION_SUFFIXES[-1]}"))


def places_of(top: str) -> tuple[list[Path], bool]:
    """Return where Python would import a name from, less any `.py`, and if that settles it.

    It does not for a namespace package, which any later folder may outdo.
    """
    for finder in sys.meta_path:
        with suppress(ImportError, ValueError, AttributeError), importer.FINDER.aside():
            if spec := finder.find_spec(top, None):
                found = spec.submodule_search_locations or [(spec.origin or "").removesuffix(".py")]
                return [Path(os.path.realpath(each)) for each in found if each], bool(spec.origin)
    return [], False


def modules_under(folder: Path) -> Iterator[str]:
    for file in sorted(folder.rglob("*.py")):
        name = module_name(file.relative_to(folder).as_posix())
        if all(map(str.isidentifier, name.split("."))) and name != "__init__":
            yield name


def read_source(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the task {file}: {error.strerror}. `raytrain new NAME` writes one."
        ) from None


def _package_folder(file: Path, own: imports.Imports) -> Path | None:
    """Return the top package of a task that imports from its package. Others run as scripts."""
    top = file.parents[min(max(own.level, 1), len(file.parents)) - 1]
    while (top.parent / "__init__.py").is_file() and top.parent.name.isidentifier():
        top = top.parent
    by_name = any(name.startswith(f"{top.name}.") for name in own.names)
    shadowed = (file.parent / top.name).is_dir() or (file.parent / f"{top.name}.py").is_file()
    if own.level or (by_name and (top / "__init__.py").is_file() and not shadowed):
        return top
    return None


class OwnModules:
    """Follows a task's imports, however indirect."""

    def __init__(self, file: Path, elsewhere: Collection[str], seen: Mapping[str, Path]) -> None:
        """`elsewhere` has the distributions that stay behind, even if they are working copies.

        `seen` has the places of top-level names that running the task has shown.
        """
        self.file, self.root = file, project_root(file)
        self._elsewhere, self._seen = elsewhere, seen
        package = _package_folder(file, imports.of(read_source(file)))
        self._first = package.parent if package else file.parent
        self.module = module_name(file.relative_to(self._first).as_posix()) if package else ""
        above = [folder for folder in file.parents if folder.is_relative_to(self.root)]
        self.roots = list(dict.fromkeys([self._first, *above, self.root / "src"]))
        self.files: dict[str, Path] = {}
        """By module name."""
        self.places: dict[Path, str] = {}
        """The top-level name of each package's folder, and of each lone module less `.py`."""
        self.any_name, self.texts = False, set[str]()
        self._candidates: dict[str, list[Path]] = {}
        if package:
            self.add([self.module])
        else:
            self.add(self._follow("", file))

    def _places(self, top: str) -> list[Path]:
        if top in (*sys.stdlib_module_names, "raytrain", "__main__", ""):
            return []
        if top not in self._candidates:
            found, settled = ([self._seen[top]], True) if top in self._seen else places_of(top)
            own = [
                place
                for place in found
                if not (installed(place) or canonicalize_name(top) in self._elsewhere)
                if not (settled and _compiled(place))
            ]
            later = [] if settled else [root / top for root in self.roots]
            self._candidates[top] = [self._first / top, *own, *later]
        return self._candidates[top]

    def _locate(self, name: str) -> tuple[Path, dict[str, Path]]:
        """Return the place of a dotted name's first part, and the files that importing it runs."""
        top, *rest = name.split(".")
        for place in self._places(top):
            found = {}
            for end in range(len(rest) + 1):
                stem = place.joinpath(*rest[:end])
                files = filter(os.path.isfile, (stem / "__init__.py", Path(f"{stem}.py")))
                if (file := next(files, None)) and (self.module or file != self.file):
                    found[".".join([top, *rest[:end]])] = file
            if found:
                return place, found
        return Path(), {}

    def _starting(self, prefix: str) -> Iterator[str]:
        package, _, start = prefix.rpartition(".")
        top, *rest = package.split(".")
        for folder in [place.joinpath(*rest) for place in self._places(top)] if top else self.roots:
            for entry in sorted(folder.glob("*")):
                if entry.name.startswith(start) and entry.stem.isidentifier():
                    yield (name := f"{package}.{entry.stem}".lstrip("."))
                    yield from (f"{name}.{inner}" for inner in modules_under(entry))

    def _follow(self, module: str, file: Path) -> Iterator[str]:
        found = imports.of(read_source(file), module, imports.package_of(module, file.name))
        self.any_name |= found.any_name
        self.texts |= found.texts
        yield from sorted(found.names)
        for prefix in sorted(found.prefixes):
            yield from self._starting(prefix)
        for name in found.names:  # `from package import *` loads the modules in its `__all__`
            if name.endswith(".*") and (init := self._locate(name)[1].get(name[:-2])):
                listed = filter(str.isidentifier, imports.of(read_source(init)).texts)
                yield from (name[:-1] + each for each in sorted(listed))

    def add(self, names: Iterable[str]) -> None:
        wanted = list(names)
        while wanted:
            place, found = self._locate(wanted.pop())
            for module, file in found.items():
                if module not in self.files:
                    self.files[module], self.places[place] = file, module.partition(".")[0]
                    wanted += self._follow(module, file)

    def add_file(self, file: Path) -> None:
        """Make a declared module importable, under the names that it has from the roots."""
        folders = {**dict.fromkeys(self.roots, ""), **self.places}
        self.add(
            module_name(Path(top, file.relative_to(folder)).as_posix())
            for folder, top in folders.items()
            if file.is_relative_to(folder)
        )

    def _is_named(self, text: str) -> bool:
        """Whether a text names a module or something in one, which `train.steps` only seems to."""
        if not (found := self._locate(text)[1]):
            return False
        module, file = found.popitem()
        attribute = text.removeprefix(module).lstrip(".").partition(".")[0]
        return attribute.encode() in read_source(file)

    def add_named(self, texts: Iterable[object]) -> None:
        """If the code imports by a computed name, add the modules that it or these texts name."""
        names, tried = set(imports.module_names(texts)), set[str]()
        while self.any_name and (new := {*names, *imports.module_names(self.texts)} - tried):
            self.add(filter(self._is_named, sorted(new)))
            tried |= new
