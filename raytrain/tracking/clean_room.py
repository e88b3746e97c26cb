"""Checking that an export loads in a clean process: with no network, hub cache or user's files.

It runs as a script, and imports only the standard library before it has set its own path. This
catches honest dependencies, and is no sandbox.
"""

import ctypes
import errno
import json
import os
import pickle
import re
import struct
import subprocess
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/nix", "/proc", "/sys", "/System")
VARIABLES = re.compile("PATH|LD_|LANG|LC_|CUDA|NVIDIA|OMP_|MKL_|OPENBLAS|CC|CXX")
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


def _machine() -> list[str]:
    """The system's folders, and those of the shared libraries that answering has loaded here."""
    folders = [*SYSTEM, sys.prefix, sys.base_prefix]
    folders += os.environ.get("LD_LIBRARY_PATH", "").split(":")
    folders += [str(each) for each in Path("/usr").glob("*") if each.name != "src"]
    with suppress(OSError):
        mapped = (
            line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
        )
        folders += {str(Path(file).parent) for file in mapped if re.search(r"/lib[^/]*\.so", file)}
    return list(filter(None, folders))


def ask(export: Path, model: str, request: Mapping[str, Any], workdir: Path) -> Result:
    """Have the export answer one request. `workdir` is a new folder."""
    workdir.mkdir()
    environment = {name: text for name, text in os.environ.items() if VARIABLES.match(name)}
    environment |= {"HOME": str(workdir), "TMPDIR": str(workdir), "HF_HUB_OFFLINE": "1"}
    job = export, model, dict(request), _libraries(), _machine(), sys.prefix
    done = subprocess.run(
        [sys.executable, "-I", "-S", __file__],
        input=pickle.dumps(job),
        capture_output=True,
        env=environment,
        cwd=workdir,
        check=False,
    )
    if not (workdir / "result.json").exists():
        last = done.stderr.decode(errors="replace").strip()[-1000:]
        return Result(None, f"Its process ended with status {done.returncode}. {last}", [])
    return Result(*json.loads((workdir / "result.json").read_text()))


def _landlock(allowed: list[str]) -> None:
    """Keep compiled code, which no audit hook sees, from reading other files. See landlock(7)."""
    create, add_rule, restrict, no_new_privileges, read_file, refer = 444, 445, 446, 38, 4, 1 << 13
    libc, word = ctypes.CDLL(None), ctypes.c_long
    # Before its second version, Landlock forbids moving any file to another folder.
    if libc.syscall(word(create), None, word(0), word(1)) < 2:
        return
    rules = libc.syscall(word(create), struct.pack("Q", read_file | refer), word(8), word(0))
    for folder in allowed:
        with suppress(OSError):
            beneath = struct.pack("=Qi", read_file | refer, opened := os.open(folder, os.O_PATH))
            libc.syscall(word(add_rule), word(rules), word(1), beneath, word(0))
            os.close(opened)
    libc.prctl(no_new_privileges, *map(word, (1, 0, 0, 0)))
    libc.syscall(word(restrict), word(rules), word(0))


def _audit(allowed: list[str], lacking: list[str]) -> None:
    """Refuse and note what Python code asks for."""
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
    export, model, request, libraries, machine, prefix = pickle.load(sys.stdin.buffer)
    workdir, lacking = Path.cwd(), list[str]()
    sys.path[:], sys.dont_write_bytecode = [str(export / "code"), *libraries], True
    sys.prefix = sys.exec_prefix = prefix
    allowed = [str(export), str(workdir), *libraries, *machine]
    if sys.platform == "linux":
        _landlock(allowed)
    _audit(allowed, lacking)
    try:
        from raytrain.inference.model import SavedModel
        from raytrain.inference.predict import InferenceModel

        lacking.clear()
        loaded = InferenceModel(SavedModel.read(export / model))
        [answer] = loaded.answer([loaded.request(request)])
        result = Result(answer, answer.get("error"), lacking)
    except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
        result = Result(None, "".join(traceback.format_exception_only(error)).strip(), lacking)
    (workdir / "result.json").write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    _main()
