"""A worker's main loop: import torch, then answer requests until there are no more."""

from __future__ import annotations

import gc
import json
import os
import sys
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from rocmlab.model.codec import encode
from rocmlab.model.errors import LabError, one_line
from rocmlab.worker import wire
from rocmlab.worker.observe import report_crashes


def die_quietly() -> None:
    """Let a crash leave a Python traceback, but no core file and no dialog. It is an expected result."""
    report_crashes()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def set_variables(variables: dict[str, str]) -> None:
    """Set variables in this worker's environment."""
    os.environ.update(variables)


def _import_torch() -> None:
    """Import torch, and leave the process ready to time and log its first case like any other."""
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    gc.disable()  # torch's objects last as long as the worker: searching them for garbage only takes time
    import_module("torch").empty(0)  # a stray folder named torch imports without an error
    with suppress(Exception):
        # The first backward pass imports this, for half a second that is no part of the operator.
        import_module("torch.fx.experimental.symbolic_shapes")
    gc.freeze()
    gc.enable()
    warnings.simplefilter("always", UserWarning)  # else only the first case's log has a warning
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")


def _answer(function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Call a function of this package, named as module.name, and return the reply."""
    try:
        module, name = function.rsplit(".", 1)
        return {"value": encode(getattr(import_module(f"rocmlab.worker.{module}"), name)(**arguments))}
    except LabError as error:
        return {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"error": one_line(error)}


def main() -> NoReturn:
    requests, replies = wire.channel[:] = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # native libraries print to standard output too
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (sys.stdout, sys.stderr):  # into a pipe, Windows would write its own code page
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    die_quietly()

    def reply(message: dict[str, Any]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        wire.write_all(2, wire.END_OF_LOG)
        wire.send(replies, **message)

    try:
        _import_torch()
    except Exception as error:
        traceback.print_exc()
        reply({"error": one_line(error)})
    else:
        reply({"value": None})
        for line in os.fdopen(requests, "rb", closefd=False):
            reply(_answer(**json.loads(line)))
    os._exit(0)  # a GPU runtime can hang in its exit handlers
