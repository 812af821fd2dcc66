"""Hand-made results of every impact."""

from rocmlab.api.results import Run
from rocmlab.engine.plan import make_case
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Known, Latency, Result

THREAD = "https://github.com/pytorch/pytorch/issues/156513"
KNOWN = Known("rounded-statistics", "The statistics are rounded to 16 bits", "on every GPU", (THREAD,))
_FIELDS = {
    "pass": {"verdict": "pass", "checks": (Check("output", True, 1e-7, 1e-6),)},
    "serious": {
        "verdict": "wrong",
        "impact": "serious",
        "message": "output is off by 2.3",
        "checks": (Check("output", False, 2.3, 1e-3),),
    },
    "minor": {
        "verdict": "wrong",
        "impact": "minor",
        "message": "output is off by 5e-06",
        "checks": (Check("output", False, 5e-6, 1e-6, minor=True),),
    },
    "crash": {"verdict": "crash", "message": "the process died of SIGSEGV"},
    "unsupported": {"verdict": "unsupported", "message": "This build has no such kernel."},
    "method": {"verdict": "unsupported", "unjudged": "method", "message": "its output is random"},
    "own": {"verdict": "unsupported", "unjudged": "own error", "message": "KeyError: 'weight'"},
}
_FIELDS["known"] = {**_FIELDS["minor"], "known": KNOWN}


def result(kind, case, **fields):
    return Result(case, **{"backend": "native", **_FIELDS[kind], **fields})


def run_of(*kinds, counted=False):
    """A case for each kind. If they are `counted`, as a capture's are, the first takes the most time."""
    results = []
    for seed, kind in enumerate(kinds):
        timed = {"details": {"count": 1}, "latency": Latency(1000 / (seed + 1))} if counted else {}
        results.append(result(kind, make_case("batchnorm", {"dtype": "bfloat16", "seed": seed}), **timed))
    return Run((Machine(),), tuple(results))


def any_call(function, dtype="float32", sample=0):
    arguments = f'[{{"tensor": [{sample}, 64]}}, {"0, " * 100}0]'
    return Case("aten", {"function": f"aten.{function}.default", "arguments": arguments, "dtype": dtype})
