"""MLflow's client, wrapped so that neither a rate limit nor one refused entry loses the rest."""

import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

WAITS_S = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
"""After each 429 in a row. MLflow's own retries are off, since they also wait for a dead server."""
RATE_LIMITED = re.compile(
    r"too many 429 |error code 429 |^429 |REQUEST_LIMIT_EXCEEDED|RESOURCE_EXHAUSTED"
)
REFUSED = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
TRANSIENT = re.compile(r"(?i)QueuePool|timed out|connection")
"""MLflow calls any error of its database a bad request, even these:
https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/db/utils.py"""
MAX_REFUSALS = 5
"""Refusals in a row after which a name's finite values, or its others, are not tried again."""


def _rate_limited(error: BaseException | None) -> bool:
    """Some calls for logged models raise any failure anew, as a model that was not found."""
    if error is None:
        return False
    return bool(RATE_LIMITED.search(str(error))) or _rate_limited(error.__cause__)


class RetryingClient:
    """An `MlflowClient` whose calls wait for a server that limits their rate."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        if not callable(method := getattr(self._client, name)):
            return method

        def call(*arguments: Any, **options: Any) -> Any:
            for seconds in WAITS_S:
                try:
                    return method(*arguments, **options)
                except Exception as error:  # MLflow's own, or those of requests for an artifact
                    if not _rate_limited(error):
                        raise
                time.sleep(seconds)
            return method(*arguments, **options)

        return call


def pages(search: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Yield all the results of one of the client's searches."""
    yield from (page := search(*arguments))
    while page.token:
        yield from (page := search(*arguments, page_token=page.token))


def unsupported(error: Exception) -> bool:
    """Whether the server lacks the call, as one before MLflow 3 lacks those for logged models."""
    return getattr(error, "error_code", None) in ("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED")


def repository(client: Any, uri: str) -> Any:
    """Return the files at an address in the client's store. The client itself deletes none."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return RetryingClient(get_artifact_repository(uri, tracking_uri=client.tracking_uri))


def local_folder(uri: str) -> Path | None:
    """Return the folder of artifacts that this process reads and writes as plain files."""
    from mlflow.utils.file_utils import local_file_uri_to_path

    return Path(local_file_uri_to_path(uri)) if uri.startswith(("/", "file:///")) else None


def legal_name(name: str, renamed: dict[str, str], others: Collection[str]) -> str:
    """Return a name that MLflow takes, and add it to `renamed` if it differs. The rules:
    https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/utils/validation.py"""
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


def _category(kind: str, entry: Any) -> object:
    return kind, entry.key, kind == "metrics" and math.isfinite(entry.value)


@dataclass
class RunLogger:
    """Logs to one MLflow run. One invalid entry fails its whole batch, so such a batch is split."""

    client: RetryingClient
    run_id: str
    on_refusal: Callable[[str, Exception], object]
    _refusals: Counter[object] = field(default_factory=Counter)

    def log(self, kind: str, entries: Sequence[Any]) -> None:
        """`kind` is metrics, params or tags."""
        from mlflow.exceptions import MlflowException

        entries = [e for e in entries if self._refusals[_category(kind, e)] < MAX_REFUSALS]
        if not entries:
            return
        try:
            self.client.log_batch(self.run_id, **{kind: entries})
        except MlflowException as error:
            if error.error_code not in REFUSED or TRANSIENT.search(str(error)) or self.deleted():
                raise
            if len(entries) == 1:
                self._refusals[_category(kind, entries[0])] += 1
                self.on_refusal(entries[0].key, error)
                return
            by_key = groupby(sorted(entries, key=lambda each: each.key), lambda each: each.key)
            parts: list[Sequence[Any]] = [list(same) for _, same in by_key]
            half = len(entries) // 2
            for part in parts if len(parts) > 1 else (entries[:half], entries[half:]):
                self.log(kind, part)
        else:
            for each in entries if self._refusals else ():
                del self._refusals[_category(kind, each)]

    def deleted(self) -> bool:
        return bool(self.client.get_run(self.run_id).info.lifecycle_stage == "deleted")
