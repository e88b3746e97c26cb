"""What was done to the data, for the user and for the record."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from raytrain.storage import disk
from raytrain.task import Assets

ACCOUNT = "account.json"


@dataclass
class Account:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    protocol: dict[str, str] = field(default_factory=dict)
    skipped: int = 0

    def store(self, files: Assets, folder: Path) -> None:
        """Write a catalogue's files, with this account of them."""
        disk.require_room(folder.parent, sum(map(len, files.values())), "The data's cache")
        for name, content in files.items():
            (folder / name).write_bytes(content)
        (folder / ACCOUNT).write_text(json.dumps(asdict(self)))

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / ACCOUNT).read_text()))
