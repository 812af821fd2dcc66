"""What each Python of a program on trial tells the lab. A trial's launcher prints these functions."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from rocmlab.model.case import Env
from rocmlab.ops.core.intercept import intercept


def report_crashes() -> None:
    import faulthandler

    faulthandler.enable(2)
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(0x8003)  # a crash must end the process, not open a dialog


def tell(folder: str, **event: Any) -> None:
    import json

    if os.path.isdir(folder):
        with open(os.path.join(folder, str(os.getpid())), "a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")


def observe(folder: str, deadline: float) -> None:
    import _thread
    import atexit
    import faulthandler
    import time

    def at_exit() -> None:
        torch, error = sys.modules.get("torch"), getattr(sys, "last_value", None)
        if error is not None and owner == os.getpid():
            tell(folder, exception=[type(error).__name__, str(error)])
        if hasattr(globals().get("hold"), "mattered"):
            tell(folder, held=True)
        if torch and hasattr(torch, "cuda") and torch.cuda.is_initialized():
            count = getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)()  # not amdsmi's
            peaks = map(torch.cuda.max_memory_allocated, range(count))
            tell(folder, gpu_peak_bytes=sum(peaks), gpu=torch.cuda.get_device_name())

    def show_where_it_hangs() -> None:
        time.sleep(max(0, deadline - time.time()))
        os.write(2, b"\nAt the time limit:\n")
        faulthandler.dump_traceback(2)

    owner = os.getpid() if __name__ == "__main__" else None
    report_crashes()
    atexit.register(at_exit)
    streams: Any = (sys.stdout, sys.stderr)
    for stream in filter(None, streams):
        # Into a pipe, Windows would refuse characters that its console takes.
        if owner:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
        elif stream.encoding != "utf-8" and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="backslashreplace")  # its parent may read it, in that code page
    if owner:
        _thread.start_new_thread(show_where_it_hangs, ())


def imported(folder: str, variables: Env) -> None:
    import atexit

    def overruled() -> None:
        tell(folder, overruled=[name for name, value in variables.items() if os.environ.get(name) != value])

    tell(folder, imported=True)
    if __name__ == "__main__":
        overruled()
        atexit.register(overruled)


def throw(folder: str, name: str, lines: Callable[[], None], in_force: Any, asked_first: bool) -> None:
    import atexit

    def at_exit() -> None:
        try:
            tell(folder, **{"heeded" if in_force() else "unheeded": [name]})
        except Exception:
            tell(folder, unheeded=[name])

    try:
        if in_force and asked_first and in_force():
            tell(folder, already=[name])
        lines()
    except Exception as error:
        tell(folder, refused=[name, type(error).__name__, str(error)])
        os._exit(1)
    if in_force:
        atexit.register(at_exit)  # not now, since asking can start the GPU


def survey(folder: str, torch: Any, kernels: dict[str, list[str]]) -> None:
    globals()["torch"] = torch  # for `intercept`
    seen = set()

    def noting(name: str) -> Any:
        def mend(original: Any) -> Any:
            def noted(*args: Any, **kwargs: Any) -> Any:
                if name not in seen:
                    seen.add(name)
                    tell(folder, used=[name])
                return original(*args, **kwargs)

            return noted

        return mend

    for name, names in kernels.items():
        for kernel in names:
            intercept(getattr(torch.ops.aten, kernel).default, noting(name))


def record(package: str, orders: dict[str, Any]) -> None:
    # rocmlab need not be installed here, and the program may import one that is.
    import importlib

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] == "rocmlab"}

    own = take_out()
    sys.modules["rocmlab"] = type(sys)("rocmlab")
    sys.modules["rocmlab"].__path__ = [package]
    try:
        start = importlib.import_module("rocmlab.worker.recorder.start")
        start.main({**orders, "launcher": os.path.abspath(__file__)}, __name__ == "__main__")
    finally:
        take_out()
        sys.modules.update(own)
