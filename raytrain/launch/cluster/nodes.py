"""Ray nodes on this machine. A daemon owns each, and ends exactly what it started."""

import ipaddress
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from raytrain.errors import RaytrainError, UsageError, quote
from raytrain.launch.cluster.jobs import ENTRY, token_file
from raytrain.launch.ray.env import NODE_SETTINGS, USER_HOME, ray_environment, scratch_folder
from raytrain.runs.attempt import start_time_of, this_machine
from raytrain.storage.local import Folder, to_json
from raytrain.storage.paths import STORAGE, home, storage
from raytrain.system import optional
from raytrain.system.subprocess import adopt_orphans, end_session, python_path

START_S = 180.0
SAVE_S = 120.0
"""How long a node that is stopped waits for its jobs to save, and then for Ray to leave."""
STORE_BYTES = 200 << 20  # nothing large goes through Ray's object store
# https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/scripts/scripts.py
READY = "This command will now block"


@dataclass(frozen=True)
class NodeRecord:
    """The record of a node, in RAYTRAIN_HOME/cluster."""

    head: str
    """HOST:PORT, which other nodes join."""
    address: str | None
    """The dashboard's URL, if this node is the head."""
    host: str
    pid: int
    birth: str | None
    machine: str
    scratch: str
    queue: str = ""
    """Whose queue it is the head of, if it is no node that a user has started."""

    @property
    def name(self) -> str:
        return Path(self.scratch).name

    @property
    def log(self) -> Path:
        return _records().path / f"{self.name}.log"

    @property
    def alive(self) -> bool:
        return start_time_of(self.pid) == self.birth

    def log_tail(self) -> str:
        return _records().read(self.log.name)[-1500:].decode(errors="replace").strip()

    def _began(self, process: psutil.Process) -> bool:
        with suppress(OSError, psutil.Error):
            return os.getsid(process.pid) == self.pid and self.scratch in " ".join(
                process.cmdline()
            )
        return False

    def stop(self) -> None:
        if self.alive:
            os.kill(self.pid, signal.SIGTERM)
        deadline = time.monotonic() + 2 * SAVE_S + 30
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.1)
        # A daemon that was killed has left its session, unless the id has passed to a stranger's.
        if self.alive or any(map(self._began, psutil.process_iter())):
            end_session(self.pid, None)
        shutil.rmtree(self.scratch, ignore_errors=True)
        for ending in (".json", ".log"):
            (_records() / f"{self.name}{ending}").remove()


def _records() -> Folder:
    return Folder(home() / "cluster")


def own_nodes(queue: str = "") -> list[NodeRecord]:
    """Return this machine's nodes, the heads last. The home may be shared with other machines."""
    names = (name for name in _records().names() if name.endswith(".json"))
    found = (NodeRecord(**stored) for name in names if (stored := _records().read_json(name)))
    own = (node for node in found if (node.machine, node.queue) == (this_machine(), queue))
    return sorted(own, key=lambda node: bool(node.address))


def _resolve(host: str, what: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise UsageError(f"{what}: there is no host {quote(host)}.") from None


def _own(host: str, ports: dict[str, int]) -> str:
    """Return an address of this machine, on which these ports are free."""
    address = _resolve(host, "--host")
    if ipaddress.ip_address(address).is_unspecified:
        raise UsageError("--host needs the one address by which the other nodes reach this one.")
    for option, port in {"": 0, **ports}.items():
        try:
            socket.create_server((address, port)).close()
        except OSError as error:
            if not port:
                raise UsageError(f"--host {host} is not an address of this machine.") from None
            raise UsageError(
                f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another "
                f"{option}, or see `raytrain cluster status`."
            ) from None
    return address


def _networked() -> bool:
    found = (each for card in psutil.net_if_addrs().values() for each in card)
    return any(e.family == socket.AF_INET and not e.address.startswith("127.") for e in found)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as server:
        return int(server.getsockname()[1])


def _has_token() -> bool:
    return bool(os.environ.get("RAY_AUTH_TOKEN")) or token_file().is_file()


def start_head(
    host: str,
    port: int,
    dashboard: int,
    sizes: list[str],
    attached: bool,
    queue: str = "",
    settings: Mapping[str, str] = {},
) -> NodeRecord:
    host = _own(host, {"--port": port, "--dashboard-port": dashboard})
    if port == dashboard:
        raise UsageError("--port and --dashboard-port must differ.")
    if not _has_token():
        token_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(
            os.open(token_file(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w"
        ) as f:
            f.write(secrets.token_hex(32))
    options = ["--head", f"--port={port}", f"--dashboard-host={host}"]
    options += [f"--dashboard-port={dashboard}", f"--ray-client-server-port={_free_port(host)}"]
    options += ["--include-dashboard=true", *sizes]
    address = f"http://{host}:{dashboard}"
    return _start(f"{host}:{port}", address, host, options, attached, queue, settings)


def start_for_queue(queue: str, sizes: list[str], settings: Mapping[str, str]) -> NodeRecord:
    """Start a head on loopback that ends with this process, and takes none of Ray's usual ports."""
    host, options = "127.0.0.1", [*sizes, "--min-worker-port=0", "--max-worker-port=0"]
    return start_head(host, _free_port(host), _free_port(host), options, True, queue, settings)


def join(head: str, host: str | None, sizes: list[str], attached: bool) -> NodeRecord:
    name, _, port = head.rpartition(":") if ":" in head else (head, "", "6379")
    if "/" in head or not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"{quote(head)}: expected HOST:PORT, as `raytrain cluster start` prints.")
    where = _resolve(name, head), int(port)
    try:
        with socket.create_connection(where, timeout=10) as connection:
            host = host or connection.getsockname()[0]
    except OSError as error:
        raise UsageError(f"No head answers at {head}: {error.strerror or error}.") from None
    if ipaddress.ip_address(where[0]).is_loopback and _networked():
        # Ray would put this machine's outer address in the place of 127.0.0.1, and listen there.
        raise UsageError("A head on loopback takes no other node. Start it with --host ADDRESS.")
    if not _has_token():
        raise UsageError(f"Copy the head's ~/.ray/auth_token to {token_file()} first.")
    head = "{}:{}".format(*where)
    return _start(head, None, _own(host, {}), [f"--address={head}", *sizes], attached)


def _environment(scratch: str, host: str, address: str | None) -> dict[str, str]:
    environment = ray_environment(Path(scratch), 1) | NODE_SETTINGS
    for name in ("RAYTRAIN_ADDRESS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        environment.pop(name, None)
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/ray_constants.py
    if not (address and ipaddress.ip_address(host).is_loopback):
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        named = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        environment |= {name: os.environ[name] for name in named if name in os.environ}
        environment["no_proxy"] = environment["NO_PROXY"] = f"{environment['no_proxy']},{host}"
    token = {"RAY_AUTH_TOKEN_PATH": str(token_file())}
    if value := os.environ.get("RAY_AUTH_TOKEN"):
        token = {"RAY_AUTH_TOKEN": value}
    return environment | {
        **token,
        **({STORAGE: str(storage())} if os.environ.get(STORAGE) else {}),
        "RAY_AUTH_MODE": "token",
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/worker.py
        "RAY_COLOR_PREFIX": "0",
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/ray_constants.py
        **({"RAY_API_SERVER_ADDRESS": address} if address else {}),
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": f"{SAVE_S:.0f}",
        "RAYTRAIN_HOME": str(home()),
        USER_HOME: str(Path.home()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "PYTHONPATH": python_path(environment),
    }


def _start(
    head: str,
    address: str | None,
    host: str,
    options: list[str],
    attached: bool,
    queue: str = "",
    settings: Mapping[str, str] = {},
) -> NodeRecord:
    """An `attached` node ends with this process, however that ends."""
    optional.require("ray", "A cluster's node")
    scratch = scratch_folder()
    options += [f"--node-ip-address={host}", f"--temp-dir={scratch}", "--block"]
    options += ["--log-color=false"]
    options += ["--dashboard-agent-listen-port=0", f"--object-store-memory={STORE_BYTES}"]
    _records().ensure()
    with (_records().path / f"{Path(scratch).name}.log").open("wb") as log:
        daemon = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "raytrain.launch.cluster.nodes",
                scratch,
                json.dumps([attached, bool(queue)]),
                *options,
            ],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**_environment(scratch, host, address), **settings},
            cwd=scratch,
            start_new_session=True,
        )
    _DAEMONS.append(daemon)
    node = NodeRecord(
        head, address, host, daemon.pid, start_time_of(daemon.pid), this_machine(), scratch, queue
    )
    try:
        _records().write(f"{node.name}.json", to_json(asdict(node)))
        deadline = time.monotonic() + START_S
        while READY not in (said := node.log.read_text(errors="replace")):
            if "AuthenticationError" in said or "Authentication required" in said:
                raise UsageError(f"The head at {head} does not take the token in {token_file()}.")
            if daemon.poll() is not None or time.monotonic() > deadline:
                raise RaytrainError(f"Ray did not start. The end of its log:\n{node.log_tail()}")
            time.sleep(0.1)
    except BaseException:
        node.stop()
        raise
    return node


_DAEMONS: list["subprocess.Popen[bytes]"] = []
"""Holds their pipes open for as long as this process lives."""


def _end_jobs() -> None:
    """Have the commands that run on this node save, while their workers are still there."""
    commands = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[1:] == ["-m", ENTRY]:
                process.terminate()
                commands.append(process)
    psutil.wait_procs(commands, SAVE_S)


def _end_with_caller(ending: threading.Event) -> None:
    sys.stdin.read()
    ending.set()


def _run_daemon(scratch: str, attached: bool, queue: bool, options: list[str]) -> None:
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *signalled: ending.set())
    if attached:
        threading.Thread(target=_end_with_caller, args=(ending,), daemon=True).start()
    # A job leads a session of its own, and is then found as a descendant. A queue's runs go on.
    adopt_orphans(not queue)
    command = [sys.executable, "-P", "-m", "raytrain.launch.ray.cli", "start", *options]
    ray = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while ray.poll() is None and not ending.wait(0.2):
        _reap(ray.pid)
    _end_jobs()
    if "--head" not in options:
        ray.terminate()  # which Ray tells the node's workers as a preemption, so that they save
        with suppress(subprocess.TimeoutExpired):
            ray.wait(SAVE_S)
    end_session(os.getpid(), scratch)


def _reap(but: int) -> None:
    with suppress(ChildProcessError):
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid != but:
            os.waitpid(ended.si_pid, 0)


if __name__ == "__main__":
    _attached, _queue = json.loads(sys.argv[2])
    _run_daemon(sys.argv[1], _attached, _queue, sys.argv[3:])
