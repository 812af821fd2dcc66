"""Runs of any size for the views, made up without torch."""

from dataclasses import replace

from rocmlab.api.results import Run
from rocmlab.engine.plan import expand
from rocmlab.model.case import Case
from rocmlab.model.machine import Machine
from rocmlab.model.result import Check, Latency, Result

NHWC, BATCHNORM = "PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM"
SIX = {"dtype": "float32,float16,bfloat16", "layout": "contiguous,channels_last"}
BOTH = {BATCHNORM: [None, "0", "1"], NHWC: [None, "0", "1"]}


def run_of(cases):
    def result(index, case):
        check = Check("output", index % 5 != 1, 300 if index % 5 == 1 else 0.02, 1)
        latency = Latency(90.0 + 40 * (index % 7), 5, (80.0, 90.0, 100.0))
        return replace(Result.of_checks(case, [check]), backend="miopen", latency=latency, machine="cpu")

    return Run((Machine(),), tuple(result(index, case) for index, case in enumerate(cases)))


def swept(axes, env=None):
    return run_of(expand("batchnorm", axes, env))


def only(run, kept):
    """As it was when only the results with these indices had arrived."""
    pending = tuple(result.case for index, result in enumerate(run.results) if index not in kept)
    plan = tuple(dict.fromkeys(result.case for result in run.results))
    results = tuple(run.results[index] for index in kept)
    return replace(run, results=results, missing=len(pending), pending=pending, plan=plan)


def program():
    """Under two Pythons, with long values that differ only at their ends."""
    values = [f"expandable_segments:True,garbage_collection_threshold:0.{n}" for n in (6, 8)]
    machines = (Machine(name="torch 2.6.0+rocm6.2.4"), Machine(name="torch 2.13.0+rocm7.1"))
    envs = [{"PYTORCH_HIP_ALLOC_CONF": value, NHWC: on} for value in (None, *values) for on in "01"]
    details = {"runs": 3, "seconds": 4.5, "peak_bytes": 2 * 10**9}
    results = (
        Result(Case("script", {"script": "train.py"}, env), "pass", machine=machine.name, details=details)
        for env in envs
        for machine in machines
    )
    return Run(machines, tuple(results))


def calls():
    """Of any function, as in a capture. Some differ only deep in their arguments, or in their strides."""
    arguments = (
        "x, tensor(64, 64, 3, 3), None, [1, 1], [{0}, {0}], [1, 1], False, [0, 0], 1, [True, True, False]"
    )
    axes = {"function": "aten.convolution_backward.default", "shape": (8, 64, 56, 56), "dtype": "float16"}
    return run_of(
        Case("aten", {**axes, "arguments": arguments.format(padding), "strides": strides})
        for padding in range(4)
        for strides in ((200704, 3136, 56, 1), (200704, 1, 3584, 64))
    )


RUNS = {
    "2 cases": lambda: swept({"layout": SIX["layout"]}),
    "12 cases": lambda: swept(SIX, {BATCHNORM: [0, 1]}),
    "24 cases": lambda: swept(SIX, {BATCHNORM: [0, 1], NHWC: [0, 1]}),
    "54 cases": lambda: swept(SIX, BOTH),
    "216 cases": lambda: swept({**SIX, "mode": "train,eval", "shape": "16x3x224x224,2x64x7x7"}, BOTH),
    "200 seeds": lambda: swept({"seed": range(200)}),
    "long shapes": lambda: swept({**SIX, "shape": "128x1024x112x112x112,128x1024x112x112x113"}, BOTH),
    "a program": program,
    "calls": calls,
}
