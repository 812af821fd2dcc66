"""From the command to a proven fix, for a wrong attention kernel in the large Llama. Needs a GPU."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import python_seconds, report
from tests.ops.planting import around_kernel, site_with

PROGRAM = [str(Path(__file__).with_name("models.py")), "llama-1.1b", "bfloat16", "5"]
FAULT = "".join(
    around_kernel(f"_scaled_dot_product_{backend}_attention.default", "y.copy_(y.roll(1, 1))", key="CUDA")
    for backend in ("flash", "cudnn")
)

if __name__ == "__main__":
    plain = python_seconds(*PROGRAM, repeats=1)
    with tempfile.TemporaryDirectory() as folder:
        paths = (site_with(FAULT, Path(folder, "planted")), os.environ.get("PYTHONPATH"))
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        words = ["investigate", PROGRAM[0], "--json", "--out", Path(folder, "out"), "--", *PROGRAM[1:]]
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "rocmlab", *words], env=env, stdout=subprocess.PIPE)
        ours = time.perf_counter() - start
    answer = json.loads(done.stdout)
    print(*answer["answer"], sep="\n")
    assert (answer["culprit"]["op"], answer["workaround"]["proven"]) == ("attention", True)
    report("From the command to its last file, against one plain run", ours, plain)
