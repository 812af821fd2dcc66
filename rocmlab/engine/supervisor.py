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
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

# The files in FOLDER. The lab writes the first three. It also makes room for the ending, on a disk that may
# fill.
PLAN, STOP, KILL, EXITED, ENDING = "plan", "stop", "kill", "exited", "ending"
ENDING_BYTES = 4096
POLL_S = 0.02
CENSUS_S = 0.5  # outside Linux an orphan can be known only from an earlier look at the family
DEATH_S = 5.0  # a killed process may take this long to give its memory back
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process runs. Windows has no zombies, and there `status` lists every thread."""
    with suppress(psutil.Error):
        if not process.is_running():
            return False
        # A process whose first thread has ended shows as a zombie, though another may be stuck in the driver.
        return (
            sys.platform == "win32" or process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def _repeat_input(tape: str, pipe: IO[bytes]) -> None:
    """Give the program what earlier runs have read, and then more of the lab's input, which is taped."""
    with suppress(OSError), pipe, Path(tape).open("a+b", buffering=0) as recorded:
        recorded.seek(0)
        shutil.copyfileobj(recorded, pipe)
        pipe.flush()
        while data := os.read(0, 1 << 16):
            recorded.write(data)
            pipe.write(data)
            pipe.flush()


def _input_is_a_pipe() -> bool:
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        return not (stat.S_ISREG(mode) or stat.S_ISCHR(mode))
    return False


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


class _Family:
    """The program and every process that it has started."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.care = plan["care"] or {}
        self.members: set[psutil.Process] = set()
        self.counted, self.peak = 0.0, 0
        if sys.platform == "linux":
            # Orphans become this process's children.
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on ignoring it
        env = {name: value for name, value in {**os.environ, **plan["env"]}.items() if value is not None}
        command, repeats = plan["command"], bool(self.care.get("input")) and _input_is_a_pipe()
        self.beat()
        try:
            self.program = subprocess.Popen(
                command,
                shell=isinstance(command, str),
                env=env,
                cwd=plan["cwd"],
                stdin=subprocess.PIPE if repeats else None,
                start_new_session=True,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
        except OSError as error:
            sys.exit(
                f"{command if isinstance(command, str) else command[0]} cannot be started: {error.strerror}"
            )
        if repeats:
            threading.Thread(
                target=_repeat_input, args=(self.care["input"], self.program.stdin), daemon=True
            ).start()

    def beat(self, text: bytes = b"") -> None:
        """Show that files may still be changing. A text says that they no longer are."""
        if self.care:
            with suppress(OSError):
                Path(self.care["heartbeat"]).write_bytes(text)

    def census(self) -> set[psutil.Process]:
        self.members = set(filter(is_alive, (*self.members, *psutil.Process().children(recursive=True))))
        self.counted = time.monotonic()
        self.beat()
        return self.members

    def wait_while(self, goes_on: Callable[[], object]) -> None:
        while goes_on():
            if time.monotonic() > self.counted + CENSUS_S:
                self.census()
            self.measure()
            time.sleep(POLL_S)

    def any_alive(self) -> bool:
        return any(map(is_alive, self.members)) or bool(self.census())

    def measure(self) -> None:
        """Note the largest process's memory: on Windows of the running ones, elsewhere of the ended."""
        if sys.platform == "win32":
            for process in self.members:
                with suppress(psutil.Error):
                    self.peak = max(self.peak, process.memory_info().peak_wset)
        else:
            import resource

            unit = 1 if sys.platform == "darwin" else 1024
            self.peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit

    def interrupt(self) -> None:
        """Do what Ctrl-C would.

        On Windows, each Python of the program does that itself when it sees the file.
        """
        with suppress(OSError):
            Path(self.care["interrupt"]).touch()
        if sys.platform != "win32":
            for process in self.census():
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGINT)

    def kill(self) -> list[int]:
        """Kill what is left, and return the survivors, such as one that is stuck in a GPU's driver."""
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.program.pid, signal.SIGKILL)
        killed: set[psutil.Process] = set()
        while newly_born := self.census() - killed:
            for process in newly_born:
                with suppress(psutil.Error):
                    process.kill()
            killed |= newly_born
        deadline = time.monotonic() + DEATH_S
        self.wait_while(lambda: any(map(is_alive, killed)) and time.monotonic() < deadline)
        psutil.wait_procs(psutil.Process().children(), timeout=POLL_S)
        self.measure()
        return [process.pid for process in filter(is_alive, killed)]


def _run(plan: dict[str, Any], folder: Path, lab: psutil.Process) -> dict[str, Any]:
    """Run the program until it ends or is no longer wanted, and return the attributes of its `Child`."""

    def wanted() -> bool:
        return is_alive(lab) and not (folder / STOP).exists()

    start, family = time.monotonic(), _Family(plan)
    family.wait_while(lambda: family.program.poll() is None and wanted())
    status, seconds = family.program.poll(), time.monotonic() - start
    ending: dict[str, Any] = {"status": status, "seconds": seconds}
    if grace := family.care.get("grace"):
        if status == 0:  # it may have left work to a process in the background
            with suppress(OSError):
                (folder / EXITED).touch()
            family.wait_while(lambda: family.any_alive() and wanted())
            ending["left_running"] = len(family.census())
        if family.any_alive():
            family.interrupt()
            deadline = time.monotonic() + grace
            family.wait_while(
                lambda: family.any_alive() and time.monotonic() < deadline and not (folder / KILL).exists()
            )
            ending["ignored_interrupt"] = time.monotonic() >= deadline
    survivors = family.kill()
    family.beat(b"ended")
    return {**ending, "survivors": survivors[:100], "peak_bytes": family.peak}


def main(lab_pid: str, folder_name: str) -> None:
    folder = Path(folder_name)
    plan = json.loads((folder / PLAN).read_bytes())
    with suppress(psutil.NoSuchProcess):
        lab = psutil.Process(int(lab_pid))
        ending = _run(plan, folder, lab)
        if is_alive(lab):
            with (folder / ENDING).open("r+b") as file:
                file.write(json.dumps(ending).encode())
            return
    for abandoned in filter(None, (folder, plan["scratch"])):
        shutil.rmtree(abandoned, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
