"""Talking to a store so that neither a rate limit nor one refused entry costs the rest."""

import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any

WAITS_S = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
"""After each 429 in a row. MLflow's own retries are off, since they also wait for a dead server."""
LIMITED = re.compile(
    r"too many 429 |error code 429 |^429 |REQUEST_LIMIT_EXCEEDED|RESOURCE_EXHAUSTED"
)
REFUSED = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
PASSING = re.compile(r"(?i)QueuePool|timed out|connection")
"""MLflow calls any error of its database a bad request, even these."""
STRIKES = 5
"""Refusals in a row after which a name's finite values, or its others, are not tried again."""


class Patient:
    """An `MlflowClient` whose calls wait for a server that limits their rate."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._client, name)

        def call(*arguments: Any, **options: Any) -> Any:
            for seconds in WAITS_S:
                try:
                    return method(*arguments, **options)
                except Exception as error:  # MLflow's own, or those of requests for an artifact
                    if not LIMITED.search(str(error)):
                        raise
                time.sleep(seconds)
            return method(*arguments, **options)

        return call


def legal_name(name: str, renamed: dict[str, str], others: Collection[str]) -> str:
    """Return a name that MLflow takes, as mlflow/utils/validation.py has it. Adds to `renamed`."""
    if name not in renamed:
        parts = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_")).split("/")
        legal = "/".join("_" if each in ("", ".", "..") else each for each in parts)
        legal = re.sub(r"^\.\.", "_", legal)
        if len(legal) > 250 or legal in renamed.values() or (legal != name and legal in others):
            legal = f"{legal[:240]}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
        if legal == name:
            return name
        renamed[name] = legal
    return renamed[name]


def legal_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")[:6000]


def _sort_of(kind: str, entry: Any) -> object:
    return kind, entry.key, kind == "metrics" and math.isfinite(entry.value)


class Batches:
    """Logs a run's entries. A store refuses a whole batch for one, so that one is searched for."""

    def __init__(
        self, client: Patient, run_id: str, on_refusal: Callable[[str, Exception], object]
    ):
        self.client, self.run_id, self.on_refusal = client, run_id, on_refusal
        self._strikes = Counter[object]()

    def log(self, kind: str, entries: Sequence[Any]) -> None:
        """`kind` is metrics, params or tags."""
        from mlflow.exceptions import MlflowException

        entries = [each for each in entries if self._strikes[_sort_of(kind, each)] < STRIKES]
        if not entries:
            return
        try:
            self.client.log_batch(self.run_id, **{kind: entries})
        except MlflowException as error:
            if error.error_code not in REFUSED or PASSING.search(str(error)) or self.deleted():
                raise
            if len(entries) == 1:
                self._strikes[_sort_of(kind, entries[0])] += 1
                self.on_refusal(entries[0].key, error)
                return
            by_key = groupby(sorted(entries, key=lambda each: each.key), lambda each: each.key)
            parts: list[Sequence[Any]] = [list(same) for _, same in by_key]
            half = len(entries) // 2
            for part in parts if len(parts) > 1 else (entries[:half], entries[half:]):
                self.log(kind, part)
        else:
            for each in entries if self._strikes else ():
                del self._strikes[_sort_of(kind, each)]

    def deleted(self) -> bool:
        return bool(self.client.get_run(self.run_id).info.lifecycle_stage == "deleted")
