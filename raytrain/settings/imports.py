"""Reading from a module's text what it may import. No code is run."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePosixPath

from raytrain.settings.project import Code, layout_of, sources

IMPORTERS = {
    *("import_module", "__import__", "resolve_name", "locate", "import_string"),
    *("instantiate", "get_class", "get_method", "get_object"),
}
"""Functions that import by a name: those of the standard library, Werkzeug and Hydra."""
_NO_MODULE = re.compile(r"train|val|test|.*\.(py|[ct]sv|jsonl?|ya?ml|txt|pth?|parquet|np[yz])")


@dataclass
class Imports:
    names: set[str] = field(default_factory=set)
    """Dotted names, whose last parts may be attributes."""
    prefixes: set[str] = field(default_factory=set)
    """The known starts of computed names, like `models.` of f"models.{name}"."""
    any_name: bool = False
    """Whether it imports by a name that is computed from its first letter on."""
    texts: set[str] = field(default_factory=set)
    level: int = 0
    """The most dots of a relative import."""


@lru_cache(maxsize=1024)
def parse(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # running it tells the user
        return ast.Module([], [])


def _start(node: ast.expr, known: dict[str, str]) -> tuple[str, bool]:
    """Return the known start of a computed text, and whether that is all of it."""
    match node:
        case ast.Constant(str(text)):
            return text, True
        case ast.Name(name) if name in known:
            return known[name], True
        case ast.FormattedValue(value):
            return _start(value, known)
        case ast.BinOp(left, ast.Mod()) | ast.Call(ast.Attribute(left, "format")):
            return re.split(r"[%{]", _start(left, known)[0])[0], False
        case ast.BinOp(left, ast.Add(), right):
            parts = [left, right]
        case ast.JoinedStr(values):
            parts = values
        case _:
            return "", False
    start = ""
    for text, whole in (_start(part, known) for part in parts):
        start += text
        if not whole:
            return start, False
    return start, True


def _absolute(name: str, package: str) -> str:
    if not (level := len(name) - len(name.lstrip("."))):
        return name
    parts = package.split(".")
    return ".".join([*parts[: max(0, len(parts) - level + 1)], name[level:]]).lstrip(".")


@lru_cache(maxsize=1024)
def of(source: bytes, module: str = "", package: str = "", *, nested: bool = True) -> Imports:
    """`nested`: in the module's functions and blocks too."""
    found, tree = Imports(), parse(source)
    known = {"__name__": module, "__package__": package}
    for node in ast.walk(tree) if nested else tree.body:
        match node:
            case ast.Import(aliases):
                found.names |= {alias.name for alias in aliases}
            case ast.ImportFrom(parent, aliases, level):
                base = "." * level + (f"{parent}." if parent else "")
                found.names |= {_absolute(base + alias.name, package) for alias in aliases}
                found.level = max(found.level, level)
            case ast.Constant(str(text)) if len(text) < 200:
                found.texts.add(text)
            case ast.Call(ast.Name(call) | ast.Attribute(_, call), [first, *rest], keywords) if (
                call in IMPORTERS
            ):
                name, whole = _start(first, known)
                anchors = [*rest, *(each.value for each in keywords if each.arg == "package")]
                anchor = _start(anchors[0], known)[0] if anchors else ""
                name = _absolute(name, anchor or package).replace(":", ".")
                if name:
                    (found.names if whole else found.prefixes).add(name)
                found.any_name |= not name
    return found


def module_names(texts: Iterable[object]) -> Iterator[str]:
    """Yield what could name a module, such as `nets.big` in "nets.big:Net" or in a list."""
    for text in map(str, texts):
        for word in re.split(r"""[\s,:()\[\]{}'"]+""", text):
            if re.fullmatch(r"[^\W\d]\w*(\.\w+)*", word) and not _NO_MODULE.fullmatch(word):
                yield word


def package_of(module: str, file: str) -> str:
    return module if PurePosixPath(file).name == "__init__.py" else module.rpartition(".")[0]


def dependencies(code: Code, *, nested: bool = True) -> set[str]:
    """Return the packages that code imports, but for its own, raytrain and the standard library."""
    modules = layout_of(code).modules
    named = {file: module for module, file in modules.items()}
    names = set()
    for file, text in sources(code).items():
        module = named.get(file, "")
        names |= of(text, module, package_of(module, file), nested=nested).names
    own = {module.partition(".")[0] for module in modules}
    tops = {name.partition(".")[0] for name in names}
    return set(filter(str.isidentifier, tops - own - {"raytrain", *sys.stdlib_module_names}))
