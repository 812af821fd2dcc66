"""`python keeper.py LAB_PID FOLDER COMMAND...` runs a script, and ends all that it started, with the lab.

A worker's keeper watches its standard input, but a script needs its own; so this one watches the lab's
process, and a file named `stop`. It leaves the script's exit status in a file named `status`.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

POLL_S = 0.02
CENSUS_S = 0.5  # outside Linux an orphan can be known only from an earlier look at the family
_SET_CHILD_SUBREAPER = 36


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end(family: set[psutil.Process]) -> None:
    while doomed := {p for p in (*family, *psutil.Process().children(recursive=True)) if _alive(p)}:
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        if doomed <= family:  # nothing new was born, and one stuck in the GPU driver will never die
            return
        family |= doomed


def main(lab_pid: str, folder_name: str, *command: str) -> None:
    lab, folder = psutil.Process(int(lab_pid)), Path(folder_name)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become this process's children
    try:
        script = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be started: {error.strerror}")
    family: set[psutil.Process] = set()
    counted = 0.0
    while script.poll() is None and _alive(lab) and not (folder / "stop").exists():
        if time.monotonic() > counted + CENSUS_S:
            family = {p for p in (*family, *psutil.Process().children(recursive=True)) if _alive(p)}
            counted = time.monotonic()
        time.sleep(POLL_S)
    status = script.poll()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(script.pid, signal.SIGKILL)
    _end(family)
    psutil.wait_procs(psutil.Process().children(), timeout=1)
    if not _alive(lab):
        shutil.rmtree(folder, ignore_errors=True)
    elif status is not None:
        (folder / "status").write_text(str(status), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
