"""What judging adds to a compiled model's first training step, with inductor's cache cold and then warm.

Each step is the first of a new Python. The ratio is of one run: the step, over the step less the time of
keeping, repeating and comparing its compiled calls. The unwatched step of another run is shown beside it.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from time import perf_counter

DEFAULT = ("llama", "bfloat16")


def first_step(name, precision, how):
    """Print the seconds of the first step, those of them that judging took, and the compiled verdicts."""
    import rocmlab
    from benchmarks.common import seconds
    from benchmarks.models import training_step
    from rocmlab.worker.compiled.works import BackwardWork, ForwardWork

    spent = []

    def timed(method):
        def run(*args):
            start = perf_counter()
            try:
                return method(*args)
            finally:
                spent.append(perf_counter() - start)

        return run

    for kind in (ForwardWork, BackwardWork):
        for method in ("keep_inputs", "results", "reference", "checks"):
            setattr(kind, method, timed(getattr(kind, method)))
    step = training_step(name, precision, compiled=True)
    with rocmlab.watch() if how == "watched" else nullcontext() as seen:
        step_s = seconds(step)
    results = seen.run.results if seen else []
    print(
        step_s, sum(spent), *(result.shown for result in results if result.details.get("work") == "compiled")
    )


def in_new_python(cache, *words):
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
    command = [sys.executable, "-m", "benchmarks.compiled", *words]
    printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    step_s, judging_s, *verdicts = printed.splitlines()[-1].split()
    return float(step_s), float(judging_s), verdicts


if __name__ == "__main__":
    if len(sys.argv) == 4:
        first_step(*sys.argv[1:])
    else:
        model = sys.argv[1:] or DEFAULT
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                step_s, judging_s, verdicts = in_new_python(folder, *model, "watched")
                added = judging_s / (step_s - judging_s)
                print(*model, f"{cache} cache: judging takes {judging_s:.2f} s of {step_s:.1f} s", end="")
                print(f", and so adds {added:.0%};", *verdicts, flush=True)
            print(*model, f"warm cache, unwatched: {in_new_python(folder, *model, 'plain')[0]:.1f} s")
