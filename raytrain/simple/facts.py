"""What a task's `learn` returns: JSON values that are stored with the run."""

import json
from collections.abc import Mapping
from typing import Any

from raytrain.errors import UsageError

FACTS = "facts.json"


def _storable(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is neither")
    return value.tolist()


def dump_facts(facts: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(facts, ensure_ascii=False, default=_storable).encode()
    except TypeError as error:
        raise UsageError(f"`learn` must return JSON values or arrays: {error}.") from None
