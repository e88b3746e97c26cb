"""A command as it travels to a cluster, or waits in the queue: one JSON file, beside its files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrain.launch.cluster.uploads import UserFile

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

    def unpack(self, here: Path) -> dict[str, Any]:
        """Return the values, with the files that came along in place of the user's own."""
        values = dict(self.values)

        def carried(name: str | None) -> str | None:
            return f"{here / FILES}{self.files[name]}" if name in self.files else name

        if "files" in values:
            values["files"] = tuple(map(carried, values["files"]))
        if "space" in values:
            values["space"] = carried(values["space"])
        if "users" in values:
            values["users"] = {name: UserFile(*each) for name, each in values["users"].items()}
        if self.task:
            from raytrain.settings import registry

            typed, path, names = self.task
            code = {name: (here / CODE / name).read_bytes() for name in names}
            registry.CARRIED[typed] = path, code
        return values
