"""A small process between the lab and a worker: it reports the worker's end, and ends it with the lab.

A worker that hangs in native code cannot watch for anything. This process passes requests on, and kills it
as soon as the lab's end of that pipe closes, which happens however the lab dies and on every system.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Callable, NoReturn

from rocmlab.worker import wire


def supervise(pid: int, requests: int, wait: Callable[[], int], kill: Callable[[], None]) -> NoReturn:
    """Relay standard input to the worker's `requests` until either side ends, report its status, and exit."""

    def relay() -> None:
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                wire.write_all(requests, data)
        kill()

    with suppress(OSError):
        wire.send(1, pid=pid)
    threading.Thread(target=relay, daemon=True).start()
    status = wait()
    kill()  # whatever the worker started
    with suppress(OSError):
        wire.send(1, exit=status)
    os._exit(0)


def kill_group(pid: int) -> None:
    """Kill a process group, on the systems that have them."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def main(*command: str) -> None:
    """Start `command` as the worker, and supervise it."""
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=1, stderr=2, close_fds=False, start_new_session=True
        )
    except OSError as error:
        sys.exit(f"it cannot be started: {error.strerror}")

    def kill() -> None:
        kill_group(child.pid)
        child.kill()

    assert child.stdin
    supervise(child.pid, child.stdin.fileno(), child.wait, kill)
