"""What `rocmlab investigate` says of nine small models in four precisions, and how much of them it judges.

Arguments choose models and precisions by name. With `--compiled` each model goes through torch.compile.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rocmlab
from benchmarks import models

PRECISIONS = ("float32", "bfloat16", "float16", "autocast")


def compiled_verdicts(run_file):
    """The verdict of each compiled pass, with its largest error over its budget."""
    results = [
        result for result in rocmlab.load(run_file).results if result.details.get("work") == "compiled"
    ]
    passes = (("backward" if result.details["backward"] else "forward", result) for result in results)
    return "".join(f"{name} {result.shown} {result.ratio or 0:.2f}; " for name, result in passes)


def investigate(name, precision, flags):
    with tempfile.TemporaryDirectory() as folder:
        words = ["investigate", models.__file__, "--json", "--out", Path(folder, "out")]
        words += ["--cwd", folder, "--", name, precision, *flags]  # programs in one folder take turns
        env = {**os.environ, "OMP_NUM_THREADS": "2"}
        done = subprocess.run([sys.executable, "-m", "rocmlab", *words], env=env, capture_output=True)
        compiled = compiled_verdicts(Path(folder, "out", "run.jsonl")) if flags else ""
    told = json.loads(done.stdout)
    coverage = told["coverage"]
    judged, floating = coverage["floating_judged"], coverage["floating"]
    said = "" if told["outcome"] == "healthy" else " ".join(told["answer"])
    print(
        f"{name:<13}{precision:<9}{told['outcome']:<9}{judged:>4} of {floating:<5}{compiled}{said}",
        flush=True,
    )
    return coverage


if __name__ == "__main__":
    flags = [word for word in sys.argv[1:] if word == "--compiled"]
    precisions = [word for word in sys.argv[1:] if word in PRECISIONS] or PRECISIONS
    names = [word for word in sys.argv[1:] if word not in (*flags, *PRECISIONS)] or models.SMALL
    runs = [(name, precision, flags) for name in names for precision in precisions]
    with ThreadPoolExecutor(max(1, os.cpu_count() * 3 // 4)) as threads:
        coverages = list(threads.map(lambda run: investigate(*run), runs))
    judged = sum(coverage["floating_judged"] for coverage in coverages)
    floating = sum(coverage["floating"] for coverage in coverages)
    least = min(coverage["floating_judged"] / coverage["floating"] for coverage in coverages)
    print(f"{judged:,} of {floating:,} distinct floating-point calls judged: {judged / floating:.1%}")
    print(f"In the run with the fewest: {least:.1%}")
    left_out = defaultdict(Counter)
    for coverage in coverages:
        for reason, ops in coverage["reasons"].items():
            left_out[reason].update(ops)
    for reason, ops in left_out.items():
        print(f"Not judged, of any dtype, since {reason}: {dict(ops)}")
