"""Reading the files of `--config`."""

from collections.abc import Sequence
from typing import Any

from raytrain.data.text import read_text
from raytrain.settings import registry, resolve
from raytrain.storage import download, paths, s3


def read_configs(files: Sequence[str]) -> dict[str, Any]:
    """Each is a path, an s3:// URL or a config that a task ships. A later one wins."""
    given: dict[str, Any] = {}
    for file in files:
        path = s3.location(file, "--config") if "://" in file else registry.config_file(file)
        if isinstance(path, s3.S3Path):
            path = download.data(path, paths.cache(), lambda *progress: None)
        given |= resolve.parse_yaml(read_text(path, resolve.MAX_BYTES), file)
    return given
