"""What Ray runs in place of a worker: `python fork_client.py SOCKET SCRIPT ARGUMENTS...`.

It has the fork server at SOCKET run the script, and ends. If the server doesn't, it runs the script itself.
It imports only the standard library, since each worker waits for it.
"""

import json
import os
import socket
import sys

_WHILE_IMPORTING_S, _ONCE_READY_S = 40, 5
"""How long to wait for the server. Ray gives up on a worker after 60 s."""


def _main(server: str, *command: str) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ONCE_READY_S if os.access(f"{server}.ready", os.F_OK) else _WHILE_IMPORTING_S)
            connection.connect(server)
            # The request follows the child's greeting, so that no second worker starts after this one gave up.
            if socket.send_fds(connection, [b"."], [0, 1, 2]) and connection.recv(1):
                connection.sendall(json.dumps([command, dict(os.environ), os.getcwd()]).encode())  # noqa: PTH109
                return
    except OSError:
        pass
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    _main(*sys.argv[1:])
