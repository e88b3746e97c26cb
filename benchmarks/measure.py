"""Running a command with no network, and taking its time and peak memory."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from common import RAYTRAIN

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
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Measured(folder, started, seconds, cpu_seconds, usage.ru_maxrss / 1024, peak)


def submit(work: Path, settings: str, *more: object) -> Measured:
    """`settings` are split at spaces, so a path belongs in `more`."""
    return measure(work, "raytrain", RAYTRAIN, "submit", *settings.split(), *more, "--json")


def script(name: str) -> Path:
    return Path(__file__).resolve().parent / "peers" / f"{name}.py"


def torchrun(workers: int) -> list[str]:
    launcher = str(Path(sys.executable).with_name("torchrun"))
    return [launcher, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
