"""`python supervisor.py LAB_PID FOLDER` runs the program of a `Child`, and ends all that it started.

It watches the lab's process and a file, because the program may need the lab's standard input. Workers have
a supervisor of their own: theirs is forked under the Python being tested, where there is no psutil.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

PLAN, STOP, STATUS = "plan", "stop", "status"  # the files in FOLDER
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


def _run(plan: dict[str, Any], wanted: Callable[[], bool]) -> int | None:
    """The exit status, if the program ends while it is still wanted."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become this process's children
    env = {name: value for name, value in {**os.environ, **plan["env"]}.items() if value is not None}
    try:
        program = subprocess.Popen(plan["command"], env=env, cwd=plan["cwd"], start_new_session=True)
    except OSError as error:
        sys.exit(f"{plan['command'][0]} cannot be started: {error.strerror}")
    family: set[psutil.Process] = set()
    counted = 0.0
    while program.poll() is None and wanted():
        if time.monotonic() > counted + CENSUS_S:
            family = {p for p in (*family, *psutil.Process().children(recursive=True)) if _alive(p)}
            counted = time.monotonic()
        time.sleep(POLL_S)
    status = program.poll()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(program.pid, signal.SIGKILL)
    _end(family)
    psutil.wait_procs(psutil.Process().children(), timeout=1)
    return status


def main(lab_pid: str, folder_name: str) -> None:
    folder = Path(folder_name)
    plan = json.loads((folder / PLAN).read_bytes())
    with suppress(psutil.NoSuchProcess):
        lab = psutil.Process(int(lab_pid))
        status = _run(plan, lambda: _alive(lab) and not (folder / STOP).exists())
        if _alive(lab):
            if status is not None:
                (folder / STATUS).write_text(str(status), encoding="utf-8")
            return
    for abandoned in filter(None, (folder, plan["scratch"])):
        shutil.rmtree(abandoned, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
