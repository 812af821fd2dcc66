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
RESTART = "restart"  # beside the interrupt file; worker/observe.py writes it
POLL_S = 0.02
LISTING_S = 0.5  # outside Linux an orphan can be known only from an earlier list of the processes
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


class _ProcessTree:
    """The program and every process that it has started."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.options = plan["options"]  # the fields of a UserProgramOptions, or none
        self.members: set[psutil.Process] = set()
        self.listed_at, self.peak_bytes = 0.0, 0
        if sys.platform == "linux":
            # Orphans become this process's children.
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on ignoring it
        env = {name: value for name, value in {**os.environ, **plan["env"]}.items() if value is not None}
        self.start(plan["command"], isinstance(plan["command"], str), env, plan["cwd"])

    def start(self, command: str | list[str], shell: bool, env: dict[str, str], cwd: str | None) -> None:
        """Start the program's first process."""
        repeats_input = bool(self.options.get("input_tape")) and _input_is_a_pipe()
        self.write_heartbeat()
        try:
            self.program = subprocess.Popen(
                command,
                shell=shell,
                env=env,
                cwd=cwd,
                stdin=subprocess.PIPE if repeats_input else None,
                start_new_session=True,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
        except OSError as error:
            name = command if isinstance(command, str) else command[0]
            sys.exit(f"{name} cannot be started: {error.strerror}")
        if repeats_input:
            threading.Thread(
                target=_repeat_input, args=(self.options["input_tape"], self.program.stdin), daemon=True
            ).start()

    def is_running(self) -> bool:
        """Return whether the program runs. If it has ended in order to restart, start it again.

        Windows has no real `exec`, so there the program leaves its next command in a file.
        """
        if self.program.poll() is None:
            return True
        if not self.options.get("interrupt_file"):
            return False
        order = Path(self.options["interrupt_file"]).with_name(RESTART)
        with suppress(FileNotFoundError):
            command, env, cwd = json.loads(order.read_bytes())
            order.unlink()
            self.start(command, False, env, cwd)
            return True
        return False

    def write_heartbeat(self, text: bytes = b"") -> None:
        """Touch the heartbeat, to show that the user's files may still be changing.

        A heartbeat with any text in it says that they no longer are.
        """
        if self.options:
            with suppress(OSError):
                Path(self.options["heartbeat"]).write_bytes(text)

    def list_members(self) -> set[psutil.Process]:
        """Look for new processes, forget the dead ones, and return those that are alive."""
        self.members = set(filter(is_alive, (*self.members, *psutil.Process().children(recursive=True))))
        self.listed_at = time.monotonic()
        self.write_heartbeat()
        return self.members

    def wait_while(self, condition: Callable[[], object]) -> None:
        """Wait for as long as `condition` is true, keeping the members and their memory up to date."""
        while condition():
            if time.monotonic() > self.listed_at + LISTING_S:
                self.list_members()
            self.measure_memory()
            time.sleep(POLL_S)

    def has_living_member(self) -> bool:
        return any(map(is_alive, self.members)) or bool(self.list_members())

    def measure_memory(self) -> None:
        """Note the largest process's memory: on Windows of the running ones, elsewhere of the ended."""
        if sys.platform == "win32":
            for process in self.members:
                with suppress(psutil.Error):
                    self.peak_bytes = max(self.peak_bytes, process.memory_info().peak_wset)
        else:
            import resource

            unit = 1 if sys.platform == "darwin" else 1024
            self.peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit

    def interrupt(self) -> None:
        """Do what Ctrl-C would.

        On Windows, each Python of the program does that itself when it sees the file.
        """
        with suppress(OSError):
            Path(self.options["interrupt_file"]).touch()
        if sys.platform != "win32":
            for process in self.list_members():
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGINT)

    def kill(self) -> list[int]:
        """Kill what is left, and return the survivors, such as one that is stuck in a GPU's driver."""
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.program.pid, signal.SIGKILL)
        killed: set[psutil.Process] = set()
        while new_members := self.list_members() - killed:
            for process in new_members:
                with suppress(psutil.Error):
                    process.kill()
            killed |= new_members
        deadline = time.monotonic() + DEATH_S
        self.wait_while(lambda: any(map(is_alive, killed)) and time.monotonic() < deadline)
        psutil.wait_procs(psutil.Process().children(), timeout=POLL_S)
        self.measure_memory()
        return [process.pid for process in filter(is_alive, killed)]


def _run(plan: dict[str, Any], folder: Path, lab: psutil.Process) -> dict[str, Any]:
    """Run the program until it ends or is no longer wanted, and return the attributes of its `Child`."""

    def is_wanted() -> bool:
        return is_alive(lab) and not (folder / STOP).exists()

    start, tree = time.monotonic(), _ProcessTree(plan)
    tree.wait_while(lambda: is_wanted() and tree.is_running())
    status, seconds = tree.program.poll(), time.monotonic() - start
    ending: dict[str, Any] = {"status": status, "seconds": seconds}
    if grace_seconds := tree.options.get("grace_seconds"):
        if status == 0:  # it may have left work to a process in the background
            with suppress(OSError):
                (folder / EXITED).touch()
            tree.wait_while(lambda: tree.has_living_member() and is_wanted())
            ending["left_running"] = len(tree.list_members())
        if tree.has_living_member():
            tree.interrupt()
            deadline = time.monotonic() + grace_seconds
            tree.wait_while(
                lambda: (
                    tree.has_living_member() and time.monotonic() < deadline and not (folder / KILL).exists()
                )
            )
            ending["ignored_interrupt"] = time.monotonic() >= deadline
    survivors = tree.kill()
    tree.write_heartbeat(b"ended")
    return {**ending, "survivors": survivors[:100], "peak_bytes": tree.peak_bytes}


def main(lab_pid: str, folder_name: str) -> None:
    """Run the plan in the folder, and write its ending there. If the lab has died, clean up for it."""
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
