"""S3 URLs as paths, and the requests that read, write and list them.

Keys, region and endpoint come from AWS's own variables and files, never from a URL, which would
put them into configs and logs.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path, PosixPath
from typing import IO, TYPE_CHECKING, Any

from raytrain.errors import UsageError, quote
from raytrain.system import optional

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, S3FileSystem

ATTEMPTS = 10
"""Of one request. With AWS's back-off they outlast a minute or so without the server."""
_CONNECTED: dict[tuple[str, str | None], S3FileSystem] = {}


class S3Path(PosixPath):
    """/BUCKET/KEY, which prints as its URL. The system's file calls refuse it."""

    @property
    def key(self) -> str:
        return "/".join(self.parts[1:])

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __fspath__(self) -> str:
        raise TypeError(f"{self} is in S3, and not a local file")


def parse(text: str) -> Path:
    """Return a path or an S3 URL as a path. Raises ValueError for any other URL."""
    if not (found := re.match(r"([a-zA-Z][\w+.-]+)://([^/]*)(.*)", text, re.DOTALL)):
        return Path(text)
    scheme, bucket, key = found.groups()
    if ":" in bucket or "@" in bucket or "?" in bucket + key:
        raise ValueError(
            "a URL cannot hold keys or options. Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
            "AWS_ENDPOINT_URL instead"
        )
    if scheme.lower() != "s3":
        raise ValueError(f"expected a path or an s3:// URL, and not {scheme}://")
    if not re.fullmatch(r"[\w.-]{3,255}", bucket) or ".." in key.split("/"):
        raise ValueError("expected a URL like s3://bucket/folder")
    return S3Path(f"/{bucket}/{key}")


def location(text: str, what: str) -> Path:
    """Return what a user typed as an absolute path or an S3 URL. `what` names it in an error."""
    try:
        path = parse(text)
    except ValueError as error:
        raise UsageError(f"{what}: {error}.") from None
    return path if isinstance(path, S3Path) else Path(os.path.expanduser(path)).resolve()


def endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def spare_metadata_service() -> None:
    """Or AWS's libraries ask the cloud's metadata address for a region and a role."""
    if endpoint() or os.environ.get("AWS_ACCESS_KEY_ID"):
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def _open(bucket: str, attempts: int) -> S3FileSystem:
    spare_metadata_service()
    from pyarrow import fs

    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint(),
        region=region or ("us-east-1" if endpoint() else fs.resolve_s3_region(bucket)),
        connect_timeout=5,
        request_timeout=60,
        retry_strategy=fs.AwsStandardS3RetryStrategy(attempts),
        allow_delayed_open=True,  # a small file is then one request
    )


def filesystem(path: S3Path) -> S3FileSystem:
    """Return the bucket's file system. The first use fails quickly, and later ones retry."""
    bucket = path.parts[1]
    if (known := (bucket, endpoint())) not in _CONNECTED:
        try:
            _open(bucket, 2).get_file_info(f"{path.key}/.probe")
        except OSError as error:
            raise UsageError(f"Cannot reach {path}: {cause(error)}") from None
        _CONNECTED[known] = _open(bucket, ATTEMPTS)
    return _CONNECTED[known]


def cause(error: OSError) -> str:
    """Say in a sentence or two why a request failed."""
    text = str(error)
    if "NO_SUCH_BUCKET" in text:
        return "there is no such bucket."
    if re.search(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|status 40[13]", text):
        return (
            "access is denied. Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile "
            "or role in use."
        )
    if "NETWORK_CONNECTION" in text:
        where = re.sub(r"(?<=://)[^/]*@", "", endpoint() or "AWS")
        return f"nothing answers at {where}. AWS_ENDPOINT_URL names the server."
    return f"{quote(text.rpartition('operation: ')[2], 300)}."


def entries(path: S3Path, *, deep: bool = False) -> list[FileInfo]:
    """List a folder's files and folders by name. An absent folder has none."""
    from pyarrow.fs import FileSelector

    selector = FileSelector(path.key, allow_not_found=True, recursive=deep)
    return sorted(filesystem(path).get_file_info(selector), key=lambda each: each.path)


def files_under(path: S3Path) -> list[FileInfo]:
    return [each for each in entries(path, deep=True) if each.is_file]


def info(path: S3Path) -> FileInfo:
    return filesystem(path).get_file_info(path.key)


def read(path: S3Path) -> bytes:
    """Return a file's bytes, or none if it is absent."""
    with suppress(FileNotFoundError), filesystem(path).open_input_file(path.key) as file:
        return bytes(file.read())
    return b""


def write(path: S3Path, data: bytes = b"") -> None:
    with filesystem(path).open_output_stream(path.key, compression=None) as file:
        file.write(data)


@cache
def _boto(server: str | None, region: str) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=5,
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        request_checksum_calculation="when_required",  # other servers than AWS's refuse its default
    )
    return boto3.Session().client("s3", endpoint_url=server, region_name=region, config=config)


def put_new(path: S3Path, data: bytes) -> bool:
    """Write a file unless it exists with other contents. Returns whether it now has these.

    pyarrow has no conditional write. Without boto3, or on a server that lacks it, this overwrites.
    """
    bucket, _, key = path.key.partition("/")
    for tries_left in reversed(range(ATTEMPTS if optional.installed("boto3") else 0)):
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            client = _boto(endpoint(), filesystem(path).region)
            client.put_object(Bucket=bucket, Key=key, Body=data, IfNoneMatch="*")
            return True
        except BotoCoreError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 412:  # perhaps a repeat, of a request whose answer was lost
                return read(path) == data
            if status == 501:
                break
            if status != 409 or not tries_left:  # 409: another write is under way
                raise OSError(f"Cannot write {path}: status {status}, {error}") from None
            time.sleep(0.5)
    write(path, data)
    return True


def upload(file: IO[bytes], path: S3Path) -> None:
    """Write an object of any size, whole or not at all. pyarrow would complete a broken upload."""
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = path.key.partition("/")
    try:
        _boto(endpoint(), filesystem(path).region).upload_fileobj(file, bucket, key)
    except (BotoCoreError, ClientError) as error:
        raise OSError(f"Cannot write {path}: {error}") from None


def _stream(path: Path, mode: str) -> Any:
    if not isinstance(path, S3Path):
        return path.open(mode)
    store = filesystem(path)
    opening = store.open_input_stream if mode == "rb" else store.open_output_stream
    return opening(path.key, compression=None)


def copy(source: Path, target: Path) -> None:
    """Copy one file, from or to S3 or within it."""
    with _stream(source, "rb") as reading, _stream(target, "wb") as writing:
        while block := reading.read(16 << 20):
            writing.write(block)
