"""Telling a slow test by what it uses, so that `make test-fast` needs no list of tests."""

import inspect
import re
from functools import cache
from pathlib import Path
from types import CodeType

TESTS = str(Path(__file__).parents[1])
FIXTURES = {
    "machine",  # simulated GPUs
    "tiny_hub",  # Hugging Face models
    "empty_store",  # an MLflow store
    "job",  # the suite of promises
}
NAMES = {
    *("start_installed", "start_mlflow", "served", "subprocess"),  # a new Python, or a server
    *("ranks", "FORKS", "Trial"),  # several ranks
    *("reach", "wait_for"),  # a run that continues until the test stops it
    *("needs", "shared"),  # real data or a system tool
    *("tracked", "export"),  # MLflow
    "transformers",
}
STRINGS = re.compile(r"^(export|sync)\b|train\.compile=|torch\.compile")


def _flat(constants):
    for each in constants:
        yield from _flat(each) if isinstance(each, tuple) else [each]


@cache
def _mentions(code):
    """Return the names in some code, and its strings, which include its keyword arguments."""
    found = set(code.co_names)
    for each in _flat(code.co_consts):
        if isinstance(each, CodeType):
            found |= _mentions(each)
        elif isinstance(each, str):
            found.add(each)
    return frozenset(found)


def _functions(value):
    """Return a function or a class's methods, if the tests define them outside the harness."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    functions = (inspect.unwrap(each) for each in members if callable(each))
    return [
        each
        for each in filter(inspect.isfunction, functions)
        if each.__code__.co_filename.startswith(TESTS) and each.__module__ != "harness"
    ]


def used_by(item):
    """Return all that a test mentions, with its module's fixtures and the functions they call."""
    fixtures = [vars(item.module).get(name) for name in item.fixturenames]
    pending, seen, found = [item.function, *fixtures], set(), set()
    while pending:
        for function in set(_functions(pending.pop())) - seen:
            seen.add(function)
            found |= (mentions := _mentions(function.__code__))
            pending += map(function.__globals__.get, mentions)
    return found


def is_slow(item):
    if item.get_closest_marker("ray") or FIXTURES & set(item.fixturenames):
        return True
    used = used_by(item)
    return bool(NAMES & used) or any(map(STRINGS.search, used))
