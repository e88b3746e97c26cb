"""What Ray starts in place of Python: `fork_client.py SOCKET SCRIPT ARGUMENTS`.

It has a fork of `fork_server.py` run the script, and lasts as long as that does. Given
`@NAME,MODULE…` as the socket, it first starts that server, unless its Ray node has one. It runs
without site-packages, so it imports only from the standard library.
"""

import json
import os
import socket
import sys
from contextlib import suppress

BEGUN = b"!"
ON_DEMAND = "@"
SERVER = "raytrain.launch.ray.fork_server"
NODE = "--node-id="


def start_server(address: str, modules: list[str], *, silent: bool = False) -> None:
    """One that outlives its starter is `silent`, or it would hold that one's pipes open."""
    import subprocess  # few clients need it

    output = subprocess.DEVNULL if silent else None
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)  # callers wait here while the server imports
        subprocess.Popen(
            [sys.executable, "-P", "-m", SERVER, *modules],
            stdin=listener.fileno(),
            stdout=output,
            stderr=output,
            env=os.environ.copy(),
            process_group=0,  # Ray kills an actor's group
        )


def same_user(connection: socket.socket) -> bool:
    """A socket in Linux's abstract namespace has no permissions, so both ends check the other."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)  # pid, uid and gid
    return int.from_bytes(peer[4:8], sys.byteorder) == os.geteuid()


def _connect(connection: socket.socket, address: str, arguments: list[str]) -> None:
    if not address.startswith(ON_DEMAND):
        connection.connect(address)
        return
    name, *modules = address.removeprefix(ON_DEMAND).split(",")
    node = next((each.removeprefix(NODE) for each in arguments if each.startswith(NODE)), "")
    address = f"\0{name}-{node}"  # which is free again when its server ends, however it does
    if connection.connect_ex(address):
        with suppress(OSError):  # another client was quicker
            start_server(address, modules, silent=True)
        connection.connect(address)
    if not same_user(connection):
        raise PermissionError


def _forked(address: str, arguments: list[str]) -> bool:
    caller = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "cwd": os.getcwd(),  # noqa: PTH109 (pathlib would double this process's start)
        "pid": os.getpid(),
        "group": os.getpgrp(),
    }
    begun = False
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        _connect(connection, address, arguments)
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(json.dumps(caller).encode() + b"\n")
        if begun := connection.recv(1) == BEGUN:
            connection.recv(1)
    return begun


if __name__ == "__main__":
    _address, *_arguments = sys.argv[1:]
    if _arguments[0].startswith("-") or not _forked(_address, _arguments):
        os.execv(sys.executable, [sys.executable, *_arguments])  # slower, and else the same
