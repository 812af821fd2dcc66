"""The program's end of the interpreter's process: starting it once, asking it, and sending it memory."""

from __future__ import annotations

import importlib.util
import inspect
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from rocmlab.ops.core.budget import Unjudged
from rocmlab.worker.triton_kernels.messages import (
    LaunchRequest,
    PageRequest,
    RunRefusal,
    RunReply,
    RunRequest,
    receive,
    send,
)

BOOT = Path(__file__).parents[1] / "boot.py"
MOST_STARTS = 3
_VARIABLES = {
    "TRITON_INTERPRET": "1",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1"),
}


class _UnwatchedPopen(subprocess.Popen):  # type: ignore[type-arg]
    """A process of rocmlab's own. The launcher's wrapper would have it watched as the program's."""

    __init__ = inspect.unwrap(subprocess.Popen.__init__)


def _folder_of(package: str) -> str:
    """Return the folder from which the program imports a package, which may be a side environment's."""
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise Unjudged(f"Triton's interpreter needs {package}, which this Python lacks")
    return str(Path(spec.origin).parents[1])


class InterpreterProcess:
    """The one process in which this one's kernels are interpreted. Its death is no more than a refusal."""

    def __init__(self) -> None:
        self._process: Any = None
        self._starts, self._lock = 0, threading.RLock()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        if self._process:
            self._process.returncode = 0  # a fork can neither wait for it nor warn that it still runs
            self._process.stdin.raw.close()
        self._process, self._lock = None, threading.RLock()

    def start(self) -> None:
        """Start the process, unless it runs. This does not wait for it."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self.stop()
            if self._starts >= MOST_STARTS:
                raise Unjudged("the process of Triton's interpreter keeps ending")
            module, folders = "triton_kernels.interpreter.serve", map(_folder_of, ("triton", "numpy"))
            inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            self._starts += 1
            self._process = _UnwatchedPopen(
                [sys.executable, "-B", str(BOOT), module, *folders],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**inherited, **_VARIABLES},
            )

    def stop(self) -> None:
        """End the process, if it runs."""
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _ask(self, request: LaunchRequest | RunRequest, read_pages: Callable[[PageRequest], bytes]) -> Any:
        with self._lock:
            self.start()
            process = self._process
            try:
                send(process.stdin, request)
                while isinstance(reply := receive(process.stdout), PageRequest):
                    send(process.stdin, read_pages(reply))
            except BaseException as error:  # Ctrl-C too: the next request would get this one's reply
                self.stop()
                if isinstance(error, (EOFError, OSError)):
                    raise Unjudged("the process of Triton's interpreter has ended") from None
                raise
        if isinstance(reply, RunRefusal):
            raise Unjudged(reply.reason)
        return reply

    def describe(self, launch: LaunchRequest) -> None:
        """Tell the interpreter of a launch, so that its programs can be run."""
        self._ask(launch, lambda pages: b"")

    def run(self, request: RunRequest, read_pages: Callable[[PageRequest], bytes]) -> RunReply:
        """Have programs of a launch run, and return what they did. Raise Unjudged if they cannot be."""
        reply: RunReply = self._ask(request, read_pages)
        return reply
