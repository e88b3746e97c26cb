"""Where an image gets raytrain from, and the versions that it installs."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from raytrain.errors import UsageError, quote
from raytrain.system.packages import version

from . import values

KINDS = "a checkout's folder, a wheel or a git+https:// URL"


@dataclass(frozen=True)
class Source:
    kind: Literal["checkout", "wheel", "git"]
    where: str


def source(value: str) -> Source:
    if "://" in value:
        if not re.fullmatch(r"[\w+:/.@~%-]+", values.url(value, "git+https")):
            raise ValueError("expected a URL like git+https://example.com/raytrain@v1")
        return Source("git", value)
    path = Path(os.path.expanduser(values.text(value))).absolute()
    if os.path.isfile(path / "pyproject.toml") and os.path.isfile(path / "raytrain/task.py"):
        return Source("checkout", str(path))
    if os.path.isfile(path) and re.fullmatch(r"raytrain-[\w.+-]+\.whl", path.name):
        return Source("wheel", str(path))
    raise ValueError(f"expected raytrain as {KINDS}, and {quote(value)} is none of them")


def installed_source() -> Source:
    """Return what this raytrain was installed from, as the installer recorded it (PEP 610)."""
    # A checkout's egg-info may come first, and has no such record.
    for distribution in metadata.distributions(name="raytrain"):
        if record := json.loads(distribution.read_text("direct_url.json") or "{}"):
            with suppress(ValueError):
                if vcs := record.get("vcs_info"):
                    return source(f"{vcs['vcs']}+{record['url']}@{vcs['commit_id']}")
                if record["url"].startswith("file:"):
                    return source(unquote(urlsplit(record["url"]).path))
    raise UsageError(f"Cannot find what raytrain was installed from. Give --source: {KINDS}.")


def pins(extras: list[str]) -> list[str]:
    """Pin each of raytrain's own requirements that is installed here, to any build of it."""
    found = set()
    for requirement in metadata.requires("raytrain") or []:
        extra = re.search(r"extra == .([\w-]+)", requirement)
        package = re.split(r"[^\w.-]", requirement)[0]
        if not extra or extra[1] in extras:
            with suppress(metadata.PackageNotFoundError):
                found.add(f"{package}=={version(package)}")
    return sorted(found, key=str.lower)
