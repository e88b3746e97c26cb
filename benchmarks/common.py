"""What the benchmarks share: options, a scratch home, and the two ways to run a command.

`output` runs raytrain as a user would. `measure` runs any command with no network, and takes its
time and peak memory.
"""

import argparse
import json
import os
import resource
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
RAYTRAIN = str(Path(sys.executable).with_name("raytrain"))
DATA = Path(os.environ.get("RAYTRAIN_TEST_DATA") or ROOT.parent / "shared" / "data")
"""The real data, where `.ci/run` looks for it too."""
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's dataset-fashion-mnist puts it."""
FEDAVG = (
    "model.name=logreg federated.algorithm=fedavg federated.clients=100 federated.sampled=20 "
    "federated.local_steps=8 optim.lr=0.05 optim.weight_decay=0"
)

PATIENCE_S = 3600
SAMPLE_EVERY_S = 1.0
SAMPLING_SHARE = 0.005
"""Of a core. A sample walks every page, so with many processes it must be rare."""
# Its own processes too: when the command ends, the kernel ends whatever a Ray has left behind.
NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
SET_UP = 'ip link set lo up && mount --bind "$HOME/resolv.conf" /etc/resolv.conf && "$@"; exit $?'
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265",
    "GLOO_SOCKET_IFNAME": "lo",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
DROPPED = ("PYTHONDONTWRITEBYTECODE", "OMP_NUM_THREADS", "MLFLOW_TRACKING_URI", "RAY_ADDRESS")


def add_parts(parser: argparse.ArgumentParser, names: Collection[str], kind: str = "part") -> None:
    """Take any of `names` as `args.parts`. Python 3.11's `choices` would refuse an empty list."""

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(
                f"unknown {kind} {name}. The {kind}s are: {', '.join(names)}. "
                "`bench.py --list` names the other benchmarks."
            )
        return name

    told = f"{', '.join(names)}; all by default"
    parser.add_argument("parts", nargs="*", type=known, metavar=kind.upper(), help=told)


def add_data(parser: argparse.ArgumentParser, holds: str) -> None:
    parser.add_argument("--data", type=Path, default=DATA, metavar="FOLDER", help=f"holds {holds}")


def add_fashion_mnist(parser: argparse.ArgumentParser) -> None:
    told = "holds the idx files"
    parser.add_argument(
        "--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER", help=told
    )


@contextmanager
def scratch_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTRAIN_HOME"] = folder
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield Path(folder)


def output(*arguments: object, **variables: str) -> str:
    """Run raytrain to its end and return what it printed. A failure ends the benchmark."""
    words = list(map(str, arguments))
    command = [sys.executable, "-P", "-m", "raytrain", *words]  # pip's --target has no script here
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"raytrain {' '.join(words)} exited {done.returncode}:\n{done.stderr}")
    return done.stdout


def raytrain(*arguments: object, **variables: str) -> Any:
    """Return the command's JSON."""
    return json.loads(output(*arguments, "--json", **variables))


def timed(*arguments: object, **variables: str) -> tuple[Any, float]:
    """Return the command's JSON and its seconds."""
    since = time.perf_counter()
    return raytrain(*arguments, **variables), time.perf_counter() - since


def cpu_seconds() -> float:
    """Return the CPU time of all the commands that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def curve(run: Path, key: str = "train/loss", of: str = "") -> list[tuple[int, float]]:
    """Return the steps that have `key`, with its value or with that of another key."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record[of or key]) for record in records if key in record]


@dataclass(frozen=True)
class Measured:
    folder: Path
    """Where the command ran. It holds `stdout` and `stderr`."""
    started: float
    seconds: float
    cpu_seconds: float
    largest_mb: float
    """The peak of the largest process."""
    together_mb: float
    """The most that all processes held at once, with shared pages counted once, as sampled."""

    @property
    def megabytes(self) -> float:
        return max(self.largest_mb, self.together_mb)

    @property
    def result(self) -> Any:
        """What the command wrote to `result.json`, or else to its output."""
        own = self.folder / "result.json"
        return json.loads((own if own.exists() else self.folder / "stdout").read_text())


def environment() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in DROPPED}


def _megabytes(root: psutil.Process) -> float:
    total = 0
    for each in root.children(recursive=True):
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total / 2**20


def _wait(process: subprocess.Popen[bytes]) -> tuple[int, Any, float]:
    """Return the exit status, the resources used and the most memory sampled."""
    root, peak, pause = psutil.Process(process.pid), 0.0, SAMPLE_EVERY_S
    deadline = time.monotonic() + PATIENCE_S
    with os.fdopen(os.pidfd_open(process.pid)) as ended:
        while not select.select([ended], [], [], pause)[0]:
            before = time.process_time()
            peak = max(peak, _megabytes(root))
            pause = max(SAMPLE_EVERY_S, (time.process_time() - before) / SAMPLING_SHARE)
            if time.monotonic() > deadline:
                process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage, peak


def measure(work: Path, label: str, *command: object, **variables: str) -> Measured:
    """Run in a new folder under `work`. Import no torch here: a child starts from our peak."""
    folder = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=work))
    root = ["--map-root-user"] if os.geteuid() else []
    line = [*NAMESPACES, *root, "sh", "-c", SET_UP, "sh", *map(str, command)]
    with (
        tempfile.TemporaryDirectory() as home,
        (folder / "stdout").open("wb") as out,
        (folder / "stderr").open("wb") as err,
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # no look-up of the cloud
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        own = environment() | QUIET | {"HOME": home, "RAY_TMPDIR": home} | variables
        started = time.time()
        process = subprocess.Popen(
            line, cwd=folder, env=own, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        try:
            status, usage, peak = _wait(process)
        finally:
            process.kill()
        seconds = time.time() - started
    if status:
        tail = (folder / "stderr").read_text(errors="replace")[-2000:]
        raise RuntimeError(f"{label} exited {status} in {folder}:\n{tail}")
    cpu = usage.ru_utime + usage.ru_stime
    return Measured(folder, started, seconds, cpu, usage.ru_maxrss / 1024, peak)


def submit(work: Path, settings: str, *more: object) -> Measured:
    """`settings` are split at spaces, so a path belongs in `more`."""
    return measure(work, "raytrain", RAYTRAIN, "submit", *settings.split(), *more, "--json")
