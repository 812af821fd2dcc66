"""What each Python of a program tells the lab, besides its torch calls.

A run's launcher loads this file by its path as Python starts, so it imports nothing of rocmlab. Each report
is a line of JSON, which `investigation/program/reports.py` reads.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import functools
import importlib
import io
import json
import os
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Callable

POLL_S = 0.1
RESTARTED = "ROCMLAB_RESTARTED"  # a variable of the Python that takes the place of the first, on Windows


def report_crashes() -> None:
    """Make a crash print every thread's Python stack, and end the process."""
    faulthandler.enable(2)
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(0x8003)  # a crash must end the process, not open a dialog


class _TapedInput(io.RawIOBase):
    """Standard input that shows when it is waited for, by making the folder `waiting`.

    What is typed goes into the file `tape`, from which the next run reads it.
    """

    name = "<stdin>"

    def __init__(self, real: Any, tape: str, waiting: str) -> None:
        self.real, self.tape, self.waiting = real, tape, waiting
        self.position, self.main_thread = 0, _thread.get_ident()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return bool(self.real.isatty())

    def _wait_for(self, size: int) -> bytes:
        if _thread.get_ident() != self.main_thread:  # a listener for a key holds nothing up
            return bytes(self.real.read(size) or b"")
        with suppress(OSError):
            os.mkdir(self.waiting)
        try:
            return bytes(self.real.read(size) or b"")
        finally:
            with suppress(OSError):
                os.rmdir(self.waiting)

    def readinto(self, buffer: Any) -> int:
        if not self.isatty():  # the supervisor repeats a pipe or a file
            data = self._wait_for(len(buffer))
        else:
            with open(self.tape, "a+b") as tape:
                tape.seek(self.position)
                if not (data := tape.readline(len(buffer))):
                    tape.write(data := self._wait_for(len(buffer)))
            self.position += len(data)
        buffer[: len(data)] = data
        return len(data)


class Observer:
    """Installs the hooks in one Python of the program, and reports what they see to the lab.

    `launcher` has the launcher's own names, and `settings` is what `program/run.py` has put together.
    """

    def __init__(self, launcher: dict[str, Any], guard: Any, settings: dict[str, Any]) -> None:
        self.launcher, self.settings = launcher, settings
        self.is_main = launcher["__name__"] == "__main__" or bool(os.environ.pop(RESTARTED, ""))
        self.first_pid, self.has_torch = os.getpid(), False
        # Only forks share a file, since only their system appends to one safely.
        self.file = os.path.join(settings["reports"], f"{time.time_ns()}-{self.first_pid}")
        self.report_start()
        report_crashes()
        atexit.register(self.report_exit)
        self.prepare_streams()
        self.hide_own_interrupt()
        self.watch_children()
        self.install_hooks(guard)
        if sys.platform == "win32":
            _thread.start_new_thread(self.pass_on_interrupt, ())
            if self.is_main:
                os.execv = os.execve = self.restart_through_supervisor  # type: ignore[assignment]
        else:
            os.register_at_fork(after_in_child=self.report_start)
        if self.is_main and settings["deadline"]:
            _thread.start_new_thread(self.show_where_it_hangs, ())

    def report(self, **values: Any) -> None:
        """Send the lab these values, each under its name."""
        with suppress(OSError), open(self.file, "a", encoding="utf-8") as file:
            file.write(json.dumps({"pid": os.getpid(), **values}) + "\n")

    def report_start(self) -> None:
        """Report this process, and the one that stands for it, or 0.

        On Windows a virtual environment's python.exe starts the real one, and its parent sees only that.
        """
        has_stand_in = sys.platform == "win32" and sys.prefix != sys.base_prefix
        self.report(started=os.getppid() if has_stand_in else 0)

    def report_exit(self) -> None:
        """Report the exception that ends this Python, whether `hold` was needed, and its GPU memory."""
        torch, error = sys.modules.get("torch"), getattr(sys, "last_value", None)
        is_main = self.is_main and self.first_pid == os.getpid()
        if isinstance(error, Exception):
            if is_main:
                self.report(exception=[type(error).__name__, str(error)])
            elif self.has_torch:
                self.report(child_exception=[type(error).__name__, str(error)])
        if hasattr(self.launcher.get("hold"), "mattered"):
            self.report(held=True)
        with suppress(RuntimeError):  # the GPU has failed
            if torch and hasattr(torch, "cuda") and torch.cuda.is_initialized():
                count = getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)()  # not amdsmi's
                peaks = map(torch.cuda.max_memory_allocated, range(count))
                self.report(gpu_peak_bytes=sum(peaks), gpu=torch.cuda.get_device_name())

    def prepare_streams(self) -> None:
        """Make the output take any character, and tape what the first process reads from a keyboard."""
        streams: Any = (sys.stdout, sys.stderr)
        for stream in filter(None, streams):
            # Into a pipe, Windows would refuse characters that its console takes.
            if self.is_main:
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
            elif stream.encoding != "utf-8" and stream.errors in ("strict", "surrogateescape"):
                stream.reconfigure(errors="backslashreplace")  # its parent may read it, in that code page
        real: Any = sys.stdin
        if self.is_main and real and not stat.S_ISREG(os.fstat(0).st_mode):  # the lab rewinds a file
            raw = _TapedInput(real.buffer.raw, self.settings["input"], self.settings["waiting"])
            newline = None if sys.platform == "win32" else "\n"
            sys.stdin = io.TextIOWrapper(io.BufferedReader(raw), real.encoding, real.errors, newline)

    def hide_own_interrupt(self) -> None:
        """Print no traceback for the interrupt with which rocmlab stops the program."""
        usual = sys.excepthook

        def hook(kind: Any, *rest: Any) -> None:
            if kind is not KeyboardInterrupt or not os.path.exists(self.settings["interrupt"]):
                usual(kind, *rest)

        sys.excepthook = hook

    def watch_children(self) -> None:
        """Report each child that ends badly. Its parent may take no notice."""
        if sys.platform == "win32":
            actions = {
                "subprocess": self.watch_subprocess,
                "multiprocessing.popen_spawn_win32": self.watch_spawned,
            }
            self.launcher["after_import"](actions)
        else:
            waitpid = os.waitpid

            @functools.wraps(waitpid)
            def reporting(*arguments: int) -> tuple[int, int]:
                pid, status = waitpid(*arguments)
                if pid and status and not os.WIFSTOPPED(status):
                    self.report(child_ended=[pid, os.waitstatus_to_exitcode(status)])
                return pid, status

            os.waitpid = reporting

    def report_endings(self, kind: Any, *methods: str) -> None:
        """Make these methods of a class of processes report a child that ends badly."""

        def with_report(method: Any) -> Any:
            def reporting(process: Any, *args: Any, **kwargs: Any) -> Any:
                was_running = process.returncode is None
                status = method(process, *args, **kwargs)
                if status and was_running:
                    self.report(child_ended=[process.pid, status])
                return status

            return functools.wraps(method)(reporting)

        for name in methods:
            setattr(kind, name, with_report(getattr(kind, name)))

    def watch_subprocess(self, subprocess: Any) -> None:
        self.report_endings(subprocess.Popen, "wait", "poll")

    def watch_spawned(self, module: Any) -> None:
        self.report_endings(module.Popen, "wait")

    def keep_browser_closed(self, webbrowser: Any) -> None:
        """Report each page that the program would open. The lab opens it once, and not for every trial."""

        def report_page(url: str, *args: Any, **kwargs: Any) -> bool:
            self.report(opens=str(url))
            return True

        browser = webbrowser.BaseBrowser()
        browser.open = webbrowser.open = report_page
        webbrowser.get = lambda using=None: browser

    def watch_process_groups(self, module: Any) -> None:
        """Report the start of a process group, which listens for its ranks and is no server for that."""
        start = module.init_process_group

        @functools.wraps(start)
        def reporting(*args: Any, **kwargs: Any) -> Any:
            self.report(process_group=True)
            return start(*args, **kwargs)

        module.init_process_group = reporting

    def report_kill(self, pid: int, number: int) -> None:
        """Report a signal that the program sends to another process, whose death is then no crash."""
        if number and pid != os.getpid():
            self.report(killed=pid)

    def report_group_kill(self, group: int, number: int) -> None:
        """Report a signal that the program sends to a whole process group, as the process 0."""
        if number:
            self.report(killed=0)

    def load_beside(self, name: str) -> Any:
        """Return another file of rocmlab's `worker` folder as a module."""
        return self.launcher["load_module"](os.path.join(self.settings["package"], "worker", name))

    def install_hooks(self, guard: Any) -> None:
        """Install the hooks that guard the user's files, and that see signals, servers and process groups."""
        files = guard.Guard(**self.settings["guard"], refused=lambda *why: self.report(unprotected=why))
        handlers = files.audit_handlers()
        handlers["os.kill"] = self.report_kill
        handlers["os.killpg"] = self.report_group_kill

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(hook)
        actions = dict.fromkeys(guard.NATIVE_WRITERS, files.wrap_writers)
        traffic = self.load_beside("traffic.py").TapeWriter(self.settings["traffic"], self.report)
        actions.update(traffic.import_actions)
        actions["webbrowser"] = self.keep_browser_closed
        actions["torch.distributed.distributed_c10d"] = self.watch_process_groups
        actions["torch.distributed.launcher.api"] = lambda torchrun: self.report(process_group=True)
        self.launcher["after_import"](actions)
        if self.settings["seeds"]:
            self.seeds = self.load_beside("seeds.py")
            self.launcher["after_import"](
                {"random": self.seeds.seed_python, "numpy.random": self.seeds.seed_numpy}
            )

    def restart_through_supervisor(self, path: Any, words: Any, env: Any = None) -> None:
        """End this process, and have the supervisor start its successor.

        Windows' own `exec` exits with 0 and leaves an orphan, whose ending nobody would learn.
        """
        line = " ".join((f'"{os.fsdecode(path)}"', *map(os.fsdecode, words[1:])))  # as Windows joins them
        variables = {**(os.environ if env is None else env), RESTARTED: "1"}
        order = os.path.join(os.path.dirname(self.settings["interrupt"]), "restart")
        with open(order, "w", encoding="utf-8") as file:
            json.dump([line, variables, os.getcwd()], file)
        os._exit(0)

    def pass_on_interrupt(self) -> None:
        """Raise SIGINT here once the lab asks, since Windows can send Ctrl-C only to a whole console."""
        while not os.path.exists(self.settings["interrupt"]):
            time.sleep(POLL_S)
        signal.raise_signal(signal.SIGINT)

    def show_where_it_hangs(self) -> None:
        """Wait for the run's time limit, and then print every thread's stack."""
        time.sleep(max(0, self.settings["deadline"] - time.time()))
        os.write(2, b"\nAt the time limit:\n")
        faulthandler.dump_traceback(2)

    def report_import(self, variables: dict[str, str | None]) -> None:
        """Report that torch is imported, and which of the change's variables the program has set back."""

        def overruled() -> None:
            self.report(
                overruled=[name for name, value in variables.items() if os.environ.get(name) != value]
            )

        self.has_torch = True
        self.report(imported=True)
        if self.is_main:
            overruled()
            atexit.register(overruled)

    def apply_switch(self, name: str, lines: Callable[[], None], in_force: Any, check_before: bool) -> None:
        """Run a switch's lines, and report whether torch refused them, took them or did not need them.

        `in_force`, if there is one, returns whether the switch has its effect. It is called as Python exits,
        and with `check_before` also before the lines.
        """

        def report_effect() -> None:
            try:
                if in_force():
                    self.report(heeded=name)
                else:
                    self.report(unheeded=name)
            except Exception:
                self.report(unheeded=name)

        try:
            if in_force and check_before and in_force():
                self.report(already=name)
            lines()
        except Exception as error:
            self.report(refused=[name, type(error).__name__, str(error)])
            os._exit(1)
        if in_force:
            atexit.register(report_effect)  # not now, since asking can start the GPU

    @contextmanager
    def own_package(self) -> Iterator[None]:
        """Let the block import the lab's rocmlab. The program may import another, or have none."""

        def unload_rocmlab() -> dict[str, Any]:
            names = [name for name in sys.modules if name.partition(".")[0] == "rocmlab"]
            return {name: sys.modules.pop(name) for name in names}

        programs_modules = unload_rocmlab()
        sys.modules["rocmlab"] = type(sys)("rocmlab")
        sys.modules["rocmlab"].__path__ = [self.settings["package"]]
        try:
            yield
        finally:
            unload_rocmlab()
            sys.modules.update(programs_modules)

    def start_compile_timer(self) -> None:
        """Have all that this Python compiles timed, and reported as it exits."""
        with self.own_package():
            importlib.import_module("rocmlab.worker.compile_timer").start(self.report)

    def start_recorder(self) -> None:
        """Seed torch if runs are to be compared, and start the recorder if the run is watched."""
        if self.settings["seeds"]:
            self.seeds.seed_torch(sys.modules["torch"])
        if self.settings["recorder"]:
            with self.own_package():
                start = importlib.import_module("rocmlab.worker.start_recorder")
                launcher = os.path.abspath(self.launcher["__file__"])
                start.main({**self.settings["recorder"], "launcher": launcher}, self.is_main)
