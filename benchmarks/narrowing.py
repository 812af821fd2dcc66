"""The time from a miscompiled program to its proven fix and checked repro.py, against one plain run.

The program has the fault of pytorch/pytorch#198270, which a GPU shows only at a large size.
"""

import sys
import tempfile
from pathlib import Path

import rocmlab
from benchmarks.common import python_seconds, report, seconds

PROGRAM = """
import torch
device, shape = ("cuda", (1024, 2048)) if torch.cuda.is_available() else ("cpu", (8, 64))

@torch.compile
def mirror(table):
    table[torch.arange(shape[0], device=device)] = table * 3
    return table.add_(table.flip(0))

print(mirror(torch.rand(shape, device=device)).sum())
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        script, answers = Path(folder, "mirror.py"), []
        script.write_text(PROGRAM, encoding="utf-8")
        plain = python_seconds(str(script), repeats=3)
        for name in ("first", "again"):  # the second finds the kernels of its pieces in the cache
            options = {"python": sys.executable, "out": Path(folder, name)}
            taken = seconds(lambda: answers.append(rocmlab.investigate(script, **options)))  # noqa: B023
            report(f"Investigating it, {name}", taken, plain)
        print(answers[-1])
