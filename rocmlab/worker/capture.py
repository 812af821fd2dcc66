"""Run the user's script as Python would, and start recording the moment it has imported torch.

Importing torch first would be simpler, but variables that the script sets before its own import would then
do nothing.
"""

from __future__ import annotations

import builtins
import faulthandler
import importlib.util
import json
import os
import runpy
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, Callable

from rocmlab.model.errors import one_line
from rocmlab.ops import operators
from rocmlab.worker import capture_hooks
from rocmlab.worker.capture_recorder import Recorder


class _AfterTorch:
    """An import hook. It stays in place, because libraries look torch up without importing it."""

    def __init__(self, then: Callable[[], None]) -> None:
        self.then, self.looking = then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.looking:
            return None
        self.looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.looking = False
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_hook(module: types.ModuleType) -> None:
                execute(module)
                if self in sys.meta_path and hasattr(module, "library"):
                    sys.meta_path.remove(self)
                    self.then()

            loader.exec_module = execute_and_hook
        return spec


def _run(script: str, module: str, args: list[str]) -> None:
    """Not `runpy.run_path`: it takes `__main__` away on return, while threads and exit handlers need it."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.argv[:] = [script or "-m", *args]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, str(Path(script).resolve().parent if script else Path.cwd()))
    if module:
        runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        return
    main.__file__ = path = str(Path(script).absolute())
    main.__loader__ = SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main.__dict__)


def main(plan_file: str) -> None:
    plan = json.loads(Path(plan_file).read_bytes())
    recorder = Recorder(plan["journal"], plan["variables"], plan["calls"], plan["tensors"])
    watches = {name: op.watches for name, op in operators().items() if op.watches}
    faulthandler.enable()
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(0x8003)  # a crash must end the process, not open a dialog
    else:
        os.register_at_fork(after_in_child=recorder.close)  # DataLoader workers
    if "torch" in sys.modules:
        capture_hooks.install(recorder, watches)
    else:
        sys.meta_path.insert(0, _AfterTorch(lambda: capture_hooks.install(recorder, watches)))
    for name in [name for name in sys.modules if name.partition(".")[0] == "rocmlab"]:
        del sys.modules[name]  # the script may import the real rocmlab
    try:
        _run(plan["script"], plan["module"], plan["args"])
    except Exception as error:
        recorder.write(exception=one_line(error))
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
