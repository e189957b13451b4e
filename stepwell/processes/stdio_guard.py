"""Runs a JSON-RPC server that speaks on its standard input and output, and stands between it and its owner.

The server and its descendants end when the owner closes their input, which the kernel does even after SIGKILL. No
message past `MAX_MESSAGE_BYTES` reaches the owner, and whatever else the server prints goes to standard error, bounded.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from stepwell.environments.output import Output, OutputLimit
from stepwell.processes.leases import kill_until_gone
from stepwell.processes.supervisor import live_descendants

MAX_MESSAGE_BYTES = 16 * 2**20
_OUTPUT_LIMIT = OutputLimit(lines=10_000, mebibytes=1)  # from one response to the next
_GRACE_S = 1
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _guard(command: list[str]) -> None:
    owner, wire, has_ended = os.getppid(), os.fdopen(os.dup(1), "wb"), threading.Event()
    os.dup2(2, 1)  # where `Output` forwards to
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: has_ended.set())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, and so stay our descendants
    output = Output(_OUTPUT_LIMIT, forwards=True)
    try:
        server = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=output.writer,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        sys.exit(f"[{command[0]} can't be run: {error.strerror}.]")
    log = os.fdopen(os.dup(output.writer), "wb", buffering=0)
    output.start()
    relay = threading.Thread(target=_relay, args=(server.stdout, wire, log, output, has_ended), daemon=True)
    relay.start()
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)  # reads nothing: the input is the server's
    while server.poll() is None and not has_ended.is_set() and os.getppid() == owner and not hang_up.poll(50):
        pass
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_S)
    status = server.returncode
    kill_until_gone(live_descendants)
    relay.join(_GRACE_S)
    output.finish()
    if status:
        print(
            f"[The server ended: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}.]", flush=True
        )
    os._exit(0)  # the relay may be blocked in a write


def _relay(source: IO[bytes], wire: IO[bytes], log: IO[bytes], output: Output, has_ended: threading.Event) -> None:
    with log, suppress(OSError):
        while line := source.readline(MAX_MESSAGE_BYTES + 1):
            if not line.lstrip().startswith(b"{") or (b'"jsonrpc"' not in line and len(line) <= MAX_MESSAGE_BYTES):
                log.write(line)
            elif len(line) > MAX_MESSAGE_BYTES:
                print(f"[The server sent a message past the limit of {MAX_MESSAGE_BYTES >> 20} MiB.]", flush=True)
                break
            else:
                wire.write(line)
                wire.flush()
                if b'"method"' not in line[:64]:
                    output.reset()
    has_ended.set()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    _guard(sys.argv[1:])
