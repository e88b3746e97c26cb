"""Requirements in pip's form: reading them, and finding those that this environment lacks.

Once read, each is one line of a requirements file. A local path in it is the line's last word,
as a `file:` URL, which `relocated` can point elsewhere.
"""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import quote as url_quote
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from raytrain.errors import UsageError, quote

ARCHIVES = (".whl", ".tar.gz", ".zip")
_OPTION = re.compile(
    r"(-[rcfe]|--(?:requirement|constraint|find-links|editable)(?=[\s=]))[\s=]*(.+)"
)
_LOCAL = re.compile(r"(|-[cf] |[\w.,\[\]-]+ @ )file:(\S+)")
_PASSWORD = re.compile(r"://(?!git@)(?![^/@\s]*\$\{\w+\}@)[^/@\s]+@")


def requirement(line: str) -> Requirement | None:
    """Return what a line asks for. An option and a bare URL ask for nothing by name."""
    if egg := re.match(r"\S+://\S+#egg=([\w.-]+)", line):
        line = f"{egg[1]} @ {line}"
    with suppress(InvalidRequirement):
        return Requirement(re.split(r"\s+--", line)[0])
    return None


def name_of(line: str) -> str:
    return canonicalize_name(need.name) if (need := requirement(line)) else ""


def local_path(line: str) -> str | None:
    return unquote(found[2]) if (found := _LOCAL.fullmatch(line)) else None


def relocated(line: str, place: Callable[[str], str], prefix: str = "") -> str:
    """Return the line with its path, if it has one, replaced by `prefix` and `place(path)`."""
    found = _LOCAL.fullmatch(line)
    return f"{found[1]}file:{prefix}{url_quote(place(unquote(found[2])))}" if found else line


def _url(text: str, folder: Path, where: str) -> str:
    text = unquote(re.sub("^file:(//)?", "", text)) if text.startswith("file:") else text
    if not os.path.exists(path := os.path.normpath(folder / os.path.expanduser(text))):
        raise UsageError(f"{where} names {path}, which does not exist.")
    return f"file:{url_quote(path)}"


def _file(path: Path, where: str, within: tuple[Path, ...]) -> Iterator[str]:
    if (path := Path(os.path.normpath(path))) in within:
        return
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if path.suffix == ".toml":
            lines = tomllib.loads(text).get("project", {}).get("dependencies", [])
        else:
            lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"{where} names {path}, which cannot be read: {cause}.") from None
    for line in lines:
        yield from _line(line, path.parent, str(path), (*within, path))


def _line(line: str, folder: Path, where: str, within: tuple[Path, ...]) -> Iterator[str]:
    if not (line := " ".join(re.sub(r"(^|\s)#.*", "", line).split())):
        return
    if _PASSWORD.search(line):
        raise UsageError(
            f"{where} has a password in a URL, which the run would store and a cluster would "
            "show. Write ${NAME} in its place, and set that variable where pip runs."
        )
    option, value = found.groups() if (found := _OPTION.fullmatch(line)) else ("", line)
    option, value = option[-1:] if len(option) == 2 else option[2:3], value.strip("'\"")
    remote, need = re.search(r"(?<!file)://", value), requirement(line)
    if option == "e" or line == ".":  # a working copy travels as modules
        yield from _line(value, folder, where, within) if remote else ()
    elif remote or (line.startswith("-") and not option):
        yield line
    elif option == "r":
        yield from _file(folder / value, where, within)
    elif option:
        yield f"-{option} {_url(value, folder, where)}"
    elif (archive := need.url if need and need.url else line).endswith(ARCHIVES):
        name = need.name if need and need.url else re.split(r"-\d", Path(archive).name)[0]
        yield f"{name} @ {_url(archive, folder, where)}"
    elif need and not need.url:
        yield line
    else:
        raise UsageError(
            f"{where} has {quote(line)}, which is neither a specifier like timm>=1.0, a URL, a "
            "wheel nor a requirements file. A folder's modules travel when the task imports them."
        )


def read(entries: Iterable[str], folder: Path, where: str) -> list[str]:
    """Return the lines of specifiers, pip's options and files. raytrain itself is left out."""
    lines: list[str] = []
    for entry in entries:
        is_file = re.fullmatch(r"(?!-).*\.(txt|in|toml)", entry) and "://" not in entry
        lines += _file(folder / entry, where, ()) if is_file else _line(entry, folder, where, ())
    return [line for line in dict.fromkeys(lines) if name_of(line) != "raytrain"]


def of_raytrain() -> set[str]:
    """Return the names of raytrain's dependencies, those of its extras included."""
    with suppress(metadata.PackageNotFoundError):
        return set(map(name_of, metadata.requires("raytrain") or []))
    return set()


def _lack(need: Requirement, extra: str = "") -> Iterator[str]:
    if need.marker and not need.marker.evaluate({"extra": extra}):
        return
    try:
        found = metadata.distribution(need.name)
    except metadata.PackageNotFoundError:
        yield f"{need.name}{need.specifier} (it has none)"
        return
    if not need.specifier.contains(found.version, prereleases=True):
        yield f"{need.name}{need.specifier} (it has {found.version})"
    for more in map(Requirement, found.requires or [] if need.extras and not extra else []):
        for name in need.extras if "extra" in str(more.marker) else ():
            yield from _lack(more, name)


def unmet(lines: Iterable[str]) -> list[str]:
    """Describe each requirement that is not installed here, or is in another version."""
    return [text for need in map(requirement, lines) if need for text in _lack(need)]
