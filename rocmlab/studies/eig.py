"""The eig study: upstream's two checks, and latency over size and batch against a round trip to the CPU."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rocmlab.engine.plan import expand
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops.eig.checks import COMPILE, VMAP

# Solvers change algorithm just past a power of two, so those sizes come in pairs.
SIZES, QUICK_SIZES = (3, 8, 16, 32, 33, 64, 65, 128, 129, 256, 512), (3, 16, 64)
BATCHES, QUICK_BATCHES = {3: (4, 16, 64, 256), 32: (4, 16)}, {3: (4, 16)}
# Time may grow as the work does, batch * n**3. A step that is this many times steeper, or that falls
# by as much, is a cliff. Clock changes and a busy host explain a factor of two, but hardly three.
CLIFF = 3

SKIP_CONDITION = '''\
import functools, unittest, torch

@functools.lru_cache(maxsize=None)
def eig_works(device="cuda"):
    """False with no GPU, or no library for eig. Any other failure is left for the test to show."""
    if device != "cpu" and not torch.cuda.is_available():
        return False
    try:
        torch.linalg.eig(torch.eye(2, device=device))
    except RuntimeError as error:
        return not any(name in str(error) for name in ("MAGMA", "hipSOLVER", "cuSOLVER", "LAPACK"))
    return True

needs_eig = unittest.skipIf(not eig_works(), "torch.linalg.eig does not work on this GPU build")
'''


def plan(machine: Machine, quick: bool) -> list[Case]:
    """The compile check goes last, because it leaves the compiler loaded in its worker."""
    sizes, batches = (QUICK_SIZES, QUICK_BATCHES) if quick else (SIZES, BATCHES)
    shapes = [*((1, n, n) for n in sizes), *((b, n, n) for n, counts in batches.items() for b in counts)]
    via = "device" if machine.kind == "cpu" else "device,cpu"
    checks = expand("eig_checks", {"test": [VMAP] if quick else [VMAP, COMPILE]})
    return [*expand("eig", {"shape": shapes, "via": via}), *checks]


class Point(NamedTuple):
    batch: int
    n: int
    us: float
    backend: str


class Curve(NamedTuple):
    """Latency along `n` for single matrices, or along `batch` for one size."""

    along: str
    name: str
    via: str
    points: tuple[Point, ...]

    @property
    def cliffs(self) -> list[tuple[Point, Point]]:
        return [(a, b) for a, b in itertools.pairwise(self.points) if _is_cliff(a, b)]


def _is_cliff(a: Point, b: Point) -> bool:
    work = b.batch * b.n**3 / (a.batch * a.n**3)
    return not 1 / CLIFF < b.us / a.us < CLIFF * work


def curves(results: Iterable[Result]) -> list[Curve]:
    lines = defaultdict(list)
    for result in results:
        if result.case.op == "eig" and result.latency:
            *batch, _, n = result.case["shape"]
            point = Point(math.prod(batch), n, result.latency.median_us, result.backend)
            env = "".join(f", {result.case.label([name])}" for name in result.case.env)
            lines["batch", f"n = {n}{env}", result.case["via"]].append(point)
            if point.batch == 1:
                lines["n", f"one matrix{env}", result.case["via"]].append(point)
    return [Curve(*key, tuple(sorted(points))) for key, points in lines.items() if len(points) > 1]
