"""`shrink` and `workaround` without fork, as on Windows, against the same commands with it. Needs Linux.

python -m benchmarks.spawning [DEVICE [FAULT ...]]; `taskset -c 0,1` before it makes a machine with two cores.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import report
from tests.faults import wrap
from tests.ops.planting import site_with

REPEATS = int(os.environ.get("REPEATS", "3"))
CASE = ("batchnorm", "--shape", "4x8x6x6", "--layout", "channels_last", "--no-timing")
COMMAND = """
import runpy, sys
from rocmlab.engine import launcher
launcher.CAN_FORK = sys.argv.pop(1) == "fork"
runpy.run_module("rocmlab", run_name="__main__")
"""
# Each needs the vendor's library, and a case from which something can be taken, but not everything.
_FAULT = """
if torch.backends.cudnn.enabled and x.dtype != torch.float64 and x.shape[1] >= 3:
    {}
return real(*args, **kwargs)
"""
FAULTS = {
    "wrong": "return real(*args, **kwargs) + 1",
    "error": "raise RuntimeError('miopenStatusUnknownError')",
    "crash": "os.abort()",
    "poison": "x.new_zeros(1)[torch.full((1,), 9, device=x.device)].item()",  # on a GPU, a device-side assert
}
_ANSWERS = {
    "shrink": r"^.* still fails in the same way.*|^The nearest passing.*",
    "workaround": r'"(?:change|verdict)": .*',
}


class Measured(NamedTuple):
    seconds: float
    imports: int  # of torch
    output: str


def rocmlab(folder, way, *words):
    """Run a command with workers made in this `way`, fork or spawn, and return what it took."""
    (starts := folder / "starts").write_text("")
    paths = filter(None, (str(folder / "site"), os.environ.get("PYTHONPATH")))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, way, *words], env=env, capture_output=True, text=True
    )
    took = time.perf_counter() - start
    assert done.returncode == 1, done.stdout + done.stderr
    return Measured(took, len(starts.read_text()), done.stdout)


def compare(fault, device, folder):
    """Report each command's time and imports without fork, once its answer is the same both ways."""
    counted = f"with open({str(folder / 'starts')!r}, 'a') as starts: starts.write('.')\n"
    site_with(counted + wrap("torch.batch_norm", _FAULT.format(FAULTS[fault])), folder / "site")
    rocmlab(folder, "fork", "run", *CASE, "--device", device, "--out", run := str(folder / "run.jsonl"))
    for command, answer_pattern in _ANSWERS.items():
        words = (command, run, "--json") if command == "workaround" else (command, run)
        spawned, forked = [], []
        for _ in range(REPEATS):
            spawned.append(rocmlab(folder, "spawn", *words))
            forked.append(rocmlab(folder, "fork", *words))
        answers = {tuple(re.findall(answer_pattern, ran.output, re.MULTILINE)) for ran in spawned + forked}
        assert len(answers) == 1 and all(answers), answers
        ours, baseline = (statistics.median(ran.seconds for ran in runs) for runs in (spawned, forked))
        report(f"{command}, {fault}, {spawned[0].imports} imports of torch", ours, baseline)


if __name__ == "__main__":
    device, *faults = sys.argv[1:] or ["cpu"]
    print(f"{device}, {len(os.sched_getaffinity(0))} cores")
    for fault in faults or list(FAULTS)[: 3 if device == "cpu" else None]:
        with tempfile.TemporaryDirectory() as scratch:
            compare(fault, device, Path(scratch))
