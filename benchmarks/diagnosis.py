"""Diagnosing a 100 MB build log, against `grep -F` with the same key strings.

python benchmarks/diagnosis.py [MEGABYTES]
"""

from __future__ import annotations

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rocmlab.diagnosis.known_failures import known_failures
from rocmlab.diagnosis.phrases import spellings, split_phrase
from rocmlab.diagnosis.symptoms.catalog import symptom_kinds

REPEATS = 5
MAX_RATIO = 20
MAX_MEGABYTES = 300
CAUSE = "/src/torch/include/c10/util/complex.h:8:10: fatal error: 'thrust/complex.h' file not found\n"
EXPECTED = "rocm-dev-headers-missing"
WORDS = ("Reduce", "Sort", "Conv", "Norm", "Index", "Copy", "Binary", "Unary", "Pool", "Scan", "Loss", "Gemm")


def build_lines(stamped: bool) -> Iterator[str]:
    """Yield what a verbose ninja build of HIP sources prints: progress, commands and warnings."""
    rng = random.Random(0)
    for step in range(sys.maxsize):
        name = f"aten/src/ATen/native/hip/{''.join(rng.sample(WORDS, 2))}Kernel{rng.randrange(99)}.hip"
        lines = [f"[{step}/900000] Building HIPCC object caffe2/CMakeFiles/torch_hip.dir/{name}.o"]
        if step % 3 == 0:
            lines.append(
                "/opt/rocm-6.4.1/lib/llvm/bin/clang++ -DUSE_ROCM -D__HIP_PLATFORM_AMD__=1"
                " -I/src/pytorch/aten/src"
                " -isystem /opt/rocm-6.4.1/include -O3 -std=c++17 -fPIC -Wall -Werror=return-type"
                f" --offload-arch=gfx1100 -x hip -c /src/pytorch/{name} -o build/{name}.o"
            )
        if step % 5 == 0:
            lines += [
                f"/src/pytorch/{name}:{rng.randrange(900)}:7: warning: unused variable 'n'"
                " [-Wunused-variable]",
                "   41 |   int n = self.numel();",
                "      |       ^",
                "1 warning generated when compiling for gfx1100.",
            ]
        stamp = f"2026-01-02T03:{step // 60 % 60:02}:{step % 60:02}.{step % 10**7:07}Z " if stamped else ""
        yield "".join(f"{stamp}{line}\n" for line in lines)


def write_log(path: Path, size: int, stamped: bool) -> None:
    """Write a build log of about `size` bytes. The cause comes last, so neither program can stop early."""
    with path.open("w", encoding="utf-8") as log:
        for lines in build_lines(stamped):
            size -= log.write(lines)
            if size < 0:
                break
        log.write(CAUSE)


def key_strings() -> list[str]:
    """Return each spelling of the longest fixed part of every phrase that shows a cause or a symptom."""
    rules = (rule for failure in known_failures().values() for rule in failure.rules)
    signs = (sign for kind in symptom_kinds().values() for sign in kind.signs)
    phrases = (text for entry in (*rules, *signs) for text in entry.any)
    parts = (max(split_phrase(text)[::2], key=len) for text in phrases)
    return sorted({spelling.strip() for part in parts for spelling in spellings(part)})


def measure(command: list[str], output: Path) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak megabytes.

    The output goes to a file, since grep stops at the first match if it writes to /dev/null.
    """
    peak = 0
    with output.open("wb") as out:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=out)
        while process.returncode is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
            process.poll()
        return time.perf_counter() - start, peak / 1e6


def main() -> int:
    """Print both timings, and return 1 if rocmlab is too slow or takes too much memory."""
    megabytes = int(sys.argv[1]) if sys.argv[1:] else 100
    grep = shutil.which("grep") or sys.exit("this benchmark needs grep")
    within_limits = True
    with tempfile.TemporaryDirectory() as folder:
        log, keys, output = (Path(folder, name) for name in ("build.log", "keys.txt", "output"))
        keys.write_text("\n".join(key_strings()) + "\n", encoding="utf-8")
        for stamped in (False, True):
            write_log(log, megabytes * 10**6, stamped)
            baseline, ours = [], []
            for _ in range(REPEATS):
                baseline.append(measure([grep, "-F", "-f", str(keys), str(log)], output)[0])
                ours.append(
                    measure([sys.executable, "-m", "rocmlab", "diagnose", str(log), "--json"], output)
                )
            assert json.loads(output.read_bytes())["findings"][0]["id"] == EXPECTED
            base, seconds = statistics.median(baseline), statistics.median(s for s, _ in ours)
            peak = max(peak for _, peak in ours)
            within_limits &= seconds / base <= MAX_RATIO and peak < MAX_MEGABYTES
            print(
                f"{megabytes} MB, {'a timestamp on each line' if stamped else 'plain'}: grep -F {base:.2f} s,"
                f" rocmlab {seconds:.2f} s, {seconds / base:.1f}x; peak {peak:.0f} MB"
            )
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
