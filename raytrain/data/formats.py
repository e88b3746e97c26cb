"""Telling Parquet, JSON and delimited text apart, and naming their faults, for every reader."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain.data.text import open_bytes
from raytrain.errors import UsageError

UNCLOSED_QUOTE = "a quote opens here and is not closed properly"
_RECORDS = re.compile(r'\s*(```\w*\s*)?(\{\s*"|\[\s*(\{|\]\s*$))')


def is_parquet(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(4) == b"PAR1"


def starts_with_records(text: str) -> bool:
    """Whether a JSON object, or an array of them, comes first."""
    return _RECORDS.match(text) is not None


def is_json(text: str, path: Path) -> bool:
    """Tell from a file's start. One that is named as JSON is taken for it even if it is broken."""
    named = re.search(r"\.(nd)?json", path.name.lower())
    return starts_with_records(text) or bool(named and re.match(r"\s*[\[{/]", text))


def json_fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg}."
    return "nested too deeply, or a huge number."


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    """Report a failure as damage to the file. Bad text shows only when it becomes Python's."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path} is a damaged Parquet file: {error}") from None
