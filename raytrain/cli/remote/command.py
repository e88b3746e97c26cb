"""A command as it travels to a cluster: one JSON file in its Ray job's folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

COMMAND, FILES, CODE = "command.json", "files", "code"


@dataclass(frozen=True)
class RemoteCommand:
    name: str
    values: dict[str, Any]
    """Of its options and arguments."""
    files: dict[str, str] = field(default_factory=dict)
    """The files under FILES: the absolute path of each name that was typed."""
    task: tuple[str, str, list[str]] | None = None
    """Of a task in a file: its name as typed, its path, and its files under CODE."""
    environment: dict[str, str] = field(default_factory=dict)
    storages: list[str] = field(default_factory=list)
    """Further ones that `runs` lists."""
    where: dict[str, str] = field(default_factory=dict)
    """The options that suggested commands repeat."""
    live: bool = False
    """Whether the user's terminal has a progress bar."""
    elapsed: float = 0.0
    cwd: str = field(default_factory=lambda: str(Path.cwd()))
