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

PLAN, STOP, ENDING = "plan", "stop", "ending"  # the files in FOLDER
POLL_S = 0.02
CENSUS_S = 0.5  # outside Linux an orphan can be known only from an earlier look at the family
_SET_CHILD_SUBREAPER = 36


def _alive(process: psutil.Process) -> bool:
    """Windows has no zombies, and there `status` lists every thread of the machine."""
    with suppress(psutil.Error):
        return process.is_running() and (sys.platform == "win32" or process.status() != psutil.STATUS_ZOMBIE)
    return False


def _end(family: set[psutil.Process]) -> None:
    while doomed := {p for p in (*family, *psutil.Process().children(recursive=True)) if _alive(p)}:
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        if doomed <= family:  # nothing new was born, and one stuck in the GPU driver will never die
            return
        family |= doomed


def _peak_bytes(family: set[psutil.Process]) -> int:
    """Of the largest process: on Windows of those that still run, elsewhere of those that have ended."""
    if sys.platform == "win32":
        peaks = [0]
        for process in family:
            with suppress(psutil.Error):
                peaks.append(process.memory_info().peak_wset)
        return max(peaks)
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _run(plan: dict[str, Any], wanted: Callable[[], bool]) -> tuple[int | None, float, int]:
    """The exit status, if the program ends while it is still wanted; its seconds; and its peak memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become this process's children
    env = {name: value for name, value in {**os.environ, **plan["env"]}.items() if value is not None}
    command, start = plan["command"], time.monotonic()
    try:
        shell = isinstance(command, str)
        program = subprocess.Popen(command, shell=shell, env=env, cwd=plan["cwd"], start_new_session=True)
    except OSError as error:
        sys.exit(f"{command if shell else command[0]} cannot be started: {error.strerror}")
    family: set[psutil.Process] = set()
    counted, peak = 0.0, 0
    while program.poll() is None and wanted():
        if time.monotonic() > counted + CENSUS_S:
            family = {p for p in (*family, *psutil.Process().children(recursive=True)) if _alive(p)}
            counted = time.monotonic()
        peak = max(peak, _peak_bytes(family))
        time.sleep(POLL_S)
    status, seconds = program.poll(), time.monotonic() - start
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(program.pid, signal.SIGKILL)
    _end(family)
    # Grandchildren too: on Windows a virtual environment's real Python is one, and holds its files open.
    psutil.wait_procs({*family, *psutil.Process().children()}, timeout=1)
    return status, seconds, max(peak, _peak_bytes(set()))


def main(lab_pid: str, folder_name: str) -> None:
    folder = Path(folder_name)
    plan = json.loads((folder / PLAN).read_bytes())
    with suppress(psutil.NoSuchProcess):
        lab = psutil.Process(int(lab_pid))
        ending = _run(plan, lambda: _alive(lab) and not (folder / STOP).exists())
        if _alive(lab):
            (folder / ENDING).write_text(json.dumps(ending), encoding="utf-8")
            return
    for abandoned in filter(None, (folder, plan["scratch"])):
        shutil.rmtree(abandoned, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
