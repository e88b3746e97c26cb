"""The models. Each file here holds one `Recommender`, and the file's name is its `model.name`."""

import pkgutil
from functools import cache
from importlib import import_module

from .base.recommender import Recommender


@cache
def names() -> list[str]:
    files = (each.name for each in pkgutil.iter_modules(__path__) if not each.ispkg)
    return sorted(name for name in files if name[0] != "_")


@cache
def load(name: str) -> type[Recommender]:
    module = import_module(f".{name}", __name__)
    classes = (each for each in vars(module).values() if isinstance(each, type))
    return next(
        c for c in classes if issubclass(c, Recommender) and c.__module__ == module.__name__
    )
