"""The checkpoint folders of a run, and their checksummed manifests. No tensors are read here."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.runs.folder import Folder, to_json

MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
STATE = "state.safetensors"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def describe_files(directory: Path) -> dict[str, Any]:
    return {
        path.name: {"bytes": path.stat().st_size, "sha256": _checksum(path)}
        for path in sorted(directory.iterdir())
    }


def manifest_bytes(contents: dict[str, Any]) -> bytes:
    return to_json({**contents, "sha256": _seal(contents)})


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder

    @classmethod
    def at(cls, run: Folder, step: int) -> "Checkpoint":
        return cls(run / f"checkpoints/step-{step:08d}")

    @property
    def step(self) -> int:
        return int(self.folder.path.name.removeprefix("step-"))

    @property
    def weights(self) -> Path:
        return self.folder.local(WEIGHTS)

    def manifest(self) -> dict[str, Any]:
        """Return the manifest, or raise ValueError if it is damaged."""
        contents = json.loads(self.folder.read(MANIFEST))
        if not isinstance(contents, dict) or contents.pop("sha256", None) != _seal(contents):
            raise ValueError("wrong checksum")
        return contents

    def damage(self, only: str | None = None) -> str | None:
        """Say what is wrong with the checkpoint, or with one file of it. None if it is whole."""
        try:
            files = self.manifest()["files"]
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and not error.errno:
                raise
            return self._damaged(f"{MANIFEST} is missing or corrupt")
        for name in [only] if only else files:
            try:
                path, expected = self.folder.local(name), files[name]
                if (size := path.stat().st_size) != expected["bytes"]:
                    return self._damaged(f"{name} has {size:,} of {expected['bytes']:,} bytes")
                if _checksum(path) != expected["sha256"]:
                    return self._damaged(f"{name} fails its checksum")
            except OSError as error:
                if not error.errno:  # S3 did not answer, which says nothing of the checkpoint
                    raise
                return self._damaged(f"{name}: {error.strerror}")
        return None

    def _damaged(self, how: str) -> str:
        return f"Checkpoint {self.folder.path.name} is damaged: {how}."


def stored(run: Folder, steps: Sequence[int]) -> Checkpoint:
    """Return one step's checkpoint, or the weights-only one that holds the mean of several."""
    return Checkpoint.at(run, steps[0]) if len(steps) == 1 else Checkpoint(run / "checkpoints/mean")


def adopted(run: Folder, step: int) -> Checkpoint | None:
    """Return another run's checkpoint, if this run is to go on from it after this step."""
    found = Checkpoint(run / f"adopted/step-{step:08d}")
    return found if found.folder.exists() else None


def adopt(run: Folder, theirs: Checkpoint) -> None:
    """Keep another run's checkpoint beside the run's own of that step, which stays as validated."""
    if not adopted(run, theirs.step):
        theirs.folder.copy_to(run / f"adopted/{theirs.folder.path.name}")
    for name in (run / "adopted").names()[:-1]:
        (run / f"adopted/{name}").remove()


def checkpoints(run: Folder) -> list[Checkpoint]:
    """Return a run's checkpoints, newest first."""
    folder = run / "checkpoints"
    found = [
        Checkpoint(folder / name) for name in folder.names() if re.fullmatch(r"step-\d+", name)
    ]
    return sorted(found, key=lambda each: -each.step)


def first_whole(candidates: list[Checkpoint]) -> tuple[Checkpoint | None, list[str]]:
    """Return the first whole checkpoint, and what is wrong with those before it."""
    problems: list[str] = []
    for each in candidates:
        if (damage := each.damage()) is None:
            return each, problems
        problems.append(damage)
    return None, problems
