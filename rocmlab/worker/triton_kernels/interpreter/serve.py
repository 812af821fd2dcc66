"""The main loop of the interpreter's process. It ends when the program closes its pipe, or dies."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from typing import Any

from rocmlab.model.errors import one_line
from rocmlab.worker.triton_kernels.messages import LaunchRequest, PageRequest, RunRefusal, receive, send

KEPT = 3  # launches. A few threads of the program may each be judging one
OLDEST_TRITON = (3, 4)


def _load_interpreter() -> Any:
    """Return the class that interprets a launch, or else the refusal that says why there is none."""
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
            return RunRefusal(f"the interpreter of Triton {triton.__version__} is too old to judge with")
        from rocmlab.worker.triton_kernels.interpreter.runs import InterpretedLaunch
    except Exception as error:
        return RunRefusal(f"Triton's interpreter cannot start: {one_line(error)}")
    return InterpretedLaunch


def main(*folders: str) -> None:
    """Answer the program's requests, with the Triton and the numpy that are in these folders."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program
    sys.path[:0] = folders
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that is printed can pass for a reply
    interpreter, launches = _load_interpreter(), dict[int, Any]()

    def fetch(request: PageRequest) -> Any:
        send(replies, request)
        return receive(requests)

    def reply_to(request: Any) -> Any:
        if isinstance(interpreter, RunRefusal):
            return interpreter
        if isinstance(request, LaunchRequest):
            launches[request.number] = interpreter(request, fetch)
            if len(launches) > KEPT:
                del launches[min(launches)]
            return None
        if request.launch not in launches:
            return RunRefusal("too many launches were being judged at once")
        return launches[request.launch].run(request)

    with suppress(EOFError, OSError):
        while True:
            send(replies, reply_to(receive(requests)))
