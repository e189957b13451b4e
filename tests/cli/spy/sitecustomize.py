"""Runs in every Python process of a test: records and blocks traffic that would leave the machine."""

import os
import sys

_LOCAL = ("127.0.0.1", "localhost", "::1", "0.0.0.0", "", None, os.uname().nodename)


def _note(line):
    with open(os.environ["SPY_LOG"], "a") as log:  # noqa: PTH123
        print(line, file=log)


def _audit(event, args):
    if event == "import" and args[0] == "torch":
        _note(f"torch {os.getpid()}")
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        target = args[0] if event.startswith("socket.get") else args[1][0] if isinstance(args[1], tuple) else None
        if (target.decode() if isinstance(target, bytes) else target) not in _LOCAL:
            _note(f"outside {target} {sys.argv}")
            raise OSError("the tests allow only loopback")


sys.addaudithook(_audit)
