"""Run the user's program, and start recording the moment it has imported torch."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from rocmlab.model.errors import one_line
from rocmlab.ops import operators
from rocmlab.worker import capture_hooks
from rocmlab.worker.capture_recorder import Recorder
from rocmlab.worker.launch import after_torch, run_program
from rocmlab.worker.observe import report_crashes


def main(plan_file: str) -> None:
    plan = json.loads(Path(plan_file).read_bytes())
    recorder = Recorder(plan["journal"], plan["variables"], plan["calls"], plan["tensors"])
    watches = {name: op.watches for name, op in operators().items() if op.watches}
    report_crashes()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=recorder.close)  # DataLoader workers
    after_torch(lambda torch: capture_hooks.install(recorder, watches))
    for name in [name for name in sys.modules if name.partition(".")[0] == "rocmlab"]:
        del sys.modules[name]  # the script may import the real rocmlab
    try:
        run_program(plan["words"])
    finally:
        if error := getattr(sys, "last_value", None):
            recorder.write(exception=one_line(error))
