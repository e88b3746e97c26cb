"""What a private Ray starts in place of Python: `fork_client.py SOCKET SCRIPT ARGUMENTS`.

It has a fork of `fork_server.py` run the script, and lasts as long as that does. It runs without
site-packages, so it imports only from the standard library.
"""

import json
import os
import socket
import sys
from contextlib import suppress

BEGUN = b"!"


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
        connection.connect(address)
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(json.dumps(caller).encode() + b"\n")
        if begun := connection.recv(1) == BEGUN:
            connection.recv(1)
    return begun


if __name__ == "__main__":
    _address, *_arguments = sys.argv[1:]
    if _arguments[0].startswith("-") or not _forked(_address, _arguments):
        os.execv(sys.executable, [sys.executable, *_arguments])  # slower, and else the same
