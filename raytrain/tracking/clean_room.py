"""Loading an export as another machine would: with no network, hub cache or path of the user's.

It runs as a script, and imports only the standard library before it has set its own path. This
catches honest dependencies, and is no sandbox.
"""

import errno
import json
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/nix", "/proc", "/sys", "/usr", "/System")
VARIABLES = (
    "PATH",
    "LD_",
    "LANG",
    "LC_",
    "CUDA",
    "NVIDIA",
    "OMP_",
    "MKL_",
    "OPENBLAS",
    "CC",
    "CXX",
)
"""Starts of the names that describe the machine, and so are passed on."""


class Result(NamedTuple):
    answer: dict[str, Any] | None
    error: str | None
    lacking: list[str]
    """The files and hosts that it asked for in vain."""


def _libraries() -> list[str]:
    """Python's own folders and those of installed packages, but no working copy."""
    prefixes = sys.prefix, sys.base_prefix
    return [
        str(folder)
        for folder in (Path(each).absolute() for each in sys.path if each)
        if any(map(folder.is_relative_to, prefixes)) or any(folder.glob("*.dist-info/RECORD"))
    ]


def ask(export: Path, model: str, request: Mapping[str, Any], room: Path) -> Result:
    """Have the export answer one request. `room` is a new folder."""
    room.mkdir()
    environment = {name: text for name, text in os.environ.items() if name.startswith(VARIABLES)}
    environment |= {"HOME": str(room), "TMPDIR": str(room), "HF_HUB_OFFLINE": "1"}
    job = export, model, dict(request), _libraries(), [sys.prefix, sys.base_prefix]
    done = subprocess.run(
        [sys.executable, "-I", "-S", __file__],
        input=pickle.dumps(job),
        capture_output=True,
        env=environment,
        cwd=room,
        check=False,
    )
    if not (room / "result.json").exists():
        last = done.stderr.decode(errors="replace").strip()[-1000:]
        return Result(None, f"Its process ended with status {done.returncode}. {last}", [])
    return Result(*json.loads((room / "result.json").read_text()))


def _fence(allowed: list[str], lacking: list[str]) -> None:
    inside = tuple(
        f"{form(each).rstrip('/')}/" for each in allowed for form in (str, os.path.realpath)
    )

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (it folds `..`)
            if not f"{path}/".startswith(inside):
                lacking.append(path)
                raise FileNotFoundError(errno.ENOENT, "Not in the export", path)
        elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
            place = arguments[event == "socket.connect"]
            lacking.append(f"the network, for {place[0] if isinstance(place, tuple) else place}")
            raise OSError(errno.ENETUNREACH, "An export has no network")

    sys.addaudithook(check)


def _main() -> None:
    export, model, request, libraries, prefixes = pickle.load(sys.stdin.buffer)
    room, lacking = Path.cwd(), list[str]()
    sys.path[:], sys.dont_write_bytecode = [str(export / "code"), *libraries], True
    sys.prefix = sys.exec_prefix = prefixes[0]
    linked = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    _fence([str(export), str(room), *libraries, *prefixes, *linked, *SYSTEM], lacking)
    try:
        from raytrain.engine.inference import Trained
        from raytrain.engine.saved import Saved

        lacking.clear()
        trained = Trained(Saved.read(export / model))
        [answer] = trained.answer([trained.request(request)])
        result = Result(answer, answer.get("error"), lacking)
    except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
        result = Result(None, "".join(traceback.format_exception_only(error)).strip(), lacking)
    (room / "result.json").write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    _main()
