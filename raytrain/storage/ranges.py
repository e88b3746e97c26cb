"""Reading parts of a file that must not change, on a disk or in S3, also from a forked process.

S3 is read through boto3, with a client for each process. A fork of pyarrow's client would share its
parent's connections, and lack the threads of AWS's C library.
"""

import os
import random
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.errors import RaytrainError, UsageError
from raytrain.storage import s3

PASSING = (408, 429, 500, 502, 503, 504)
"""Statuses after which a request is repeated."""
LONGEST_PAUSE_S = 30
_clients: dict[tuple[int, str | None, str], Any] = {}
_creating: dict[int, threading.Lock] = {}


class File(NamedTuple):
    path: Path
    size: int
    mtime_ns: int

    def changed(self, how: str = "has changed") -> UsageError:
        return UsageError(
            f"{self.path} {how} while it was in use. Restore it, or submit a new run."
        )


def read(file: File, start: int, end: int, etag: str = "") -> tuple[bytes, str]:
    """Return some bytes, and S3's ETag, which a later call may insist on. Raises after a change."""
    if isinstance(file.path, s3.S3Path):
        return _from_s3(file, file.path, start, end, etag)
    try:
        with file.path.open("rb") as opened:
            opened.seek(start)
            data, now = opened.read(end - start), os.fstat(opened.fileno())
    except FileNotFoundError:
        raise file.changed("was removed") from None
    except OSError as error:
        raise UsageError(f"Cannot read {file.path}: {error.strerror}.") from None
    if (now.st_size, now.st_mtime_ns) != (file.size, file.mtime_ns):
        raise file.changed()
    return data, ""


def _client(bucket: str) -> Any:
    with _creating.setdefault(os.getpid(), threading.Lock()):
        if (key := (os.getpid(), s3.endpoint(), bucket)) not in _clients:
            import boto3
            from botocore import UNSIGNED
            from botocore.config import Config

            s3.spare_metadata_service()
            session = boto3.Session()
            config = Config(
                connect_timeout=5,
                max_pool_connections=32,
                # Its pauses would draw from Python's generator, which is seeded for an example.
                retries={"mode": "standard", "total_max_attempts": 1},
                signature_version=None if session.get_credentials() else UNSIGNED,
            )
            region = os.environ.get("AWS_REGION") or session.region_name or "us-east-1"
            _clients[key] = session.client("s3", region, endpoint_url=key[1], config=config)
        return _clients[key]


def _from_s3(file: File, url: s3.S3Path, start: int, end: int, etag: str) -> tuple[bytes, str]:
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    bucket, _, key = url.key.partition("/")
    for attempt in range(s3.ATTEMPTS):
        time.sleep(
            random.SystemRandom().uniform(0.5, 1) * min(LONGEST_PAUSE_S, (2**attempt - 1) / 4)
        )
        try:
            got = _client(bucket).get_object(
                Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}"
            )
            data, now = got["Body"].read(), got.get("ETag", "")
        except (BotoCoreError, HTTPError) as error:
            problem = f"the request failed ({type(error).__name__})"
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status in (404, 416):
                raise file.changed("was removed" if status == 404 else "has changed") from None
            problem = f"status {status}, {error.response['Error'].get('Code')}"
            if status not in PASSING:
                raise UsageError(f"Cannot read {url}: {s3.cause(OSError(problem))}") from None
        else:
            if "ContentRange" not in got:  # a server may answer with the whole file
                data, size = data[start:end], len(data)
            else:
                size = int(got["ContentRange"].rpartition("/")[2])
            if size != file.size or etag not in ("", now):
                raise file.changed()
            return data, now
    raise RaytrainError(f"Cannot read {url} in {s3.ATTEMPTS} attempts: {problem}.")
