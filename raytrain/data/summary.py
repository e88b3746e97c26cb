"""What reading a data set found, stored in its cache entry so that it is read only once."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, Self


@dataclass(kw_only=True)
class Summary:
    """A subclass adds fields of JSON values."""

    file: ClassVar[str] = "summary.json"
    skipped: int = 0
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        (folder / self.file).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / cls.file).read_bytes()))
