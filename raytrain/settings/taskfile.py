"""A task in a user's own file: finding the code that belongs to it, and running that code.

The code is read once and then runs from memory. So a run keeps the text that it began with, and
works on a machine that has none of the files.
"""

import ast
import hashlib
import importlib.util
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from raytrain.errors import UsageError

Code: TypeAlias = Mapping[str, bytes]
"""A task's file and the modules beside it that it imports, by their paths from its folder."""
MAX_BYTES = 20 << 20


def _imported(source: bytes, name: str, nested: bool = True) -> Iterator[list[str]]:
    """Yield what a module may import, as the parts of dotted names. `nested`: in its blocks too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # running it tells the user
        return
    for node in ast.walk(tree) if nested else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = name.split("/")[: -node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def dependencies(code: Code, *, nested: bool = True) -> set[str]:
    """Return the packages that code imports, but for its own, raytrain and the standard library."""
    names = {parts[0] for name, text in code.items() for parts in _imported(text, name, nested)}
    own = {Path(name).parts[0].removesuffix(".py") for name in code}
    return names - own - {"raytrain", *sys.stdlib_module_names}


def gather(file: Path) -> Code:
    """Read a task's file, and the modules in its folder that it imports, however indirectly."""
    code: dict[str, bytes] = {}
    wanted = [file.name]
    while wanted:
        if (name := wanted.pop()) in code:
            continue
        try:
            with (file.parent / name).open("rb") as opened:
                code[name] = opened.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(
                f"Cannot read the task {file.parent / name}: {error.strerror}. "
                "`raytrain new NAME` writes one."
            ) from None
        if sum(map(len, code.values())) > MAX_BYTES:
            raise UsageError(f"{file} and its modules exceed the limit of {MAX_BYTES >> 20} MB.")
        for parts in _imported(code[name], name):
            if parts[0] in (*sys.stdlib_module_names, "raytrain", file.stem):
                continue
            stems = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
            names = (stem + ending for stem in stems for ending in (".py", "/__init__.py"))
            wanted += [each for each in names if (file.parent / each).is_file()]
    return dict(sorted(code.items()))


@lru_cache(maxsize=256)
def _ast_digest(source: bytes) -> bytes:
    try:
        return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).digest()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source


def digest(code: Code) -> str:
    """Name a version of some code. Comments and layout are no difference."""
    digests = [(name, _ast_digest(source)) for name, source in sorted(code.items())]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:8]


class _Source(SourceLoader):
    def __init__(self, file: Path, source: bytes) -> None:
        self.file, self.source = str(file), source

    def get_filename(self, fullname: str | None = None) -> str:
        return self.file

    def get_data(self, path: str) -> bytes:
        # Tracebacks then quote this text, whatever has become of the file.
        lines = self.source.decode(errors="replace").splitlines(keepends=True)
        linecache.cache[self.file] = len(self.source), None, lines, self.file
        return self.source

    def spec(self, name: str) -> ModuleSpec:
        spec = importlib.util.spec_from_loader(name, self)
        assert spec
        return spec


class _SiblingFinder(MetaPathFinder):
    """Serves the modules beside the task that was loaded last, as Python serves a script's."""

    def __init__(self) -> None:
        self.folder, self.code = Path(), dict[str, bytes]()
        self.served: list[str] = []

    def serve(self, folder: Path, code: Code) -> None:
        while self.served:
            sys.modules.pop(self.served.pop(), None)
        self.folder, self.code = folder, dict(code)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = next((f for f in (f"{stem}/__init__.py", f"{stem}.py") if f in self.code), None)
        if not file and not any(each.startswith(f"{stem}/") for each in self.code):
            return None
        self.served.append(name)
        file = file or f"{stem}/__init__.py"
        return _Source(self.folder / file, self.code.get(file, b"")).spec(name)


_SIBLINGS = _SiblingFinder()


def _failure(file: Path, error: BaseException) -> UsageError:
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [
        frame
        for frame in trace.stack
        if frame.filename != __file__ and not frame.filename.startswith("<frozen")
    ]
    return UsageError(f"The task {file} does not load:\n{''.join(trace.format()).rstrip()}")


@cache
def _run(file: Path, code: tuple[tuple[str, bytes], ...]) -> ModuleType:
    others = dict(code)
    loader = _Source(file, others.pop(file.name))
    name = f"raytrain_task_{hashlib.sha256(repr((file, code)).encode()).hexdigest()[:12]}"
    module = sys.modules[name] = importlib.util.module_from_spec(loader.spec(name))
    _SIBLINGS.serve(file.parent, others)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code: shown as theirs)
        raise _failure(file, error) from None
    module.__dict__["__code__"] = dict(code)
    return module


def subclass(file: Path, code: Code, base: type) -> type:
    """Run a task's code, once for each version of it, and return the subclass that it defines."""
    if file.name not in code:
        raise UsageError(f"The stored code of the task {file.name} is missing.")
    module = _run(file, tuple(sorted(code.items())))
    own = {
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, base) and each.__module__ == module.__name__
    }
    last = [each for each in own if not any(each in other.__mro__[1:] for other in own)]
    if len(last) != 1:
        found = " and ".join(sorted(each.__name__ for each in last)) or "none"
        raise UsageError(f"{file} must define one subclass of {base.__name__}, and has {found}.")
    if inspect.isabstract(last[0]):
        missing = ", ".join(sorted(getattr(last[0], "__abstractmethods__", ())))
        raise UsageError(f"{last[0].__name__} in {file} lacks these methods: {missing}.")
    return last[0]
