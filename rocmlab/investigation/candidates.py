"""The changes worth trying on a case, least invasive first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rocmlab.engine.variables import ignored, lookup, variables
from rocmlab.investigation.override import dangerous
from rocmlab.investigation.reproduce import diagnoses
from rocmlab.investigation.source import assignments, conv_function, fill
from rocmlab.model.case import Case, Env
from rocmlab.model.machine import Machine
from rocmlab.model.result import Result
from rocmlab.ops import operator
from rocmlab.ops.core.tensors import ITEM_BYTES


@dataclass(frozen=True)
class Candidate:
    change: str
    snippet: str
    env: Env = field(default_factory=dict)  # the variables that the snippet sets
    last_resort: bool = False  # tried only while nothing else has worked


def _library(machine: Machine) -> str:
    return {"rocm": "MIOpen", "cuda": "cuDNN"}.get(machine.kind, "the vendor library")


def _flags(machine: Machine) -> list[str]:
    """The switches that the `vendor` axis turns off; on a GPU oneDNN's plays no part."""
    return ["torch.backends.cudnn.enabled", *["torch.backends.mkldnn.enabled"] * (machine.kind == "cpu")]


def _vendor_off(case: Case, machine: Machine) -> Iterator[Candidate]:
    if case["vendor"]:
        snippet = "".join(f"{flag} = False\n" for flag in _flags(machine))
        yield Candidate(f"Turn {_library(machine)} off for every operator", snippet)


def _conversions(case: Case, what: str, template: str, **context: Any) -> Iterator[Candidate]:
    def converted(how: str, layout: str = "", dtype: str = "", last_resort: bool = False) -> Candidate:
        snippet = fill(template, layout=layout, dtype=dtype, cpu=False, **context)
        return Candidate(f"Run {what} {how}", snippet, last_resort=last_resort)

    layouts = {case["layout"], *(case.get(name, "same") for name in ("grad_layout", "weight_layout"))} - {
        "same"
    }
    irregular = case.get("strides") or case.get("buffers") == "strided"
    if irregular or layouts != {"contiguous"}:
        yield converted("on contiguous tensors", "contiguous")
    if len(case["shape"]) > 3 and (irregular or layouts != {"channels_last"}):
        yield converted("on channels_last tensors", "channels_last")
    wider = [dtype for dtype in ("float32", "float64") if ITEM_BYTES[dtype] > ITEM_BYTES[case["dtype"]]]
    for dtype in wider:
        yield converted(f"in {dtype}", dtype=dtype, last_resort=dtype != wider[0])
        if irregular or layouts != {"contiguous"}:
            yield converted(f"on contiguous {dtype} tensors", "contiguous", dtype, last_resort=True)


def _plain(what: str, template: str, **context: Any) -> Iterator[Candidate]:
    change = f"Compute {what} from plain tensor operations"
    yield Candidate(change, fill(template, dtype="float32", **context))
    yield Candidate(f"{change} in float64", fill(template, dtype="float64", **context), last_resort=True)


def _batchnorm(case: Case, machine: Machine) -> Iterator[Candidate]:
    if case["vendor"]:
        snippet = fill("batchnorm_vendor", flags=_flags(machine))
        yield Candidate(f"Turn {_library(machine)} off for batch norm only", snippet)
    yield from _conversions(case, "batch norm", "batchnorm_convert", buffers=case["buffers"] == "strided")
    yield from _plain("batch norm", "batchnorm_plain")
    yield from _vendor_off(case, machine)
    if machine.kind != "cpu":
        snippet = fill("batchnorm_convert", layout="contiguous", dtype="float32", cpu=True, buffers=True)
        yield Candidate("Run batch norm on the CPU", snippet, last_resort=True)


def _batchnorm_stats(case: Case, machine: Machine) -> Iterator[Candidate]:
    yield from _conversions(case, "the statistics", "stats_convert", gpu=machine.kind != "cpu")
    yield from _plain("the statistics", "stats_plain", gpu=machine.kind != "cpu")


def _conv(case: Case, machine: Machine) -> Iterator[Candidate]:
    function, library = conv_function(case), _library(machine)
    context = {"function": function, "rank": len(case["shape"])}
    if case["vendor"] and machine.kind != "cpu":
        for flag, change in (
            ("benchmark", "time its kernels and pick one"),
            ("deterministic", "be deterministic"),
        ):
            yield Candidate(f"Make {library} {change}", f"torch.backends.cudnn.{flag} = True\n")
    yield from _conversions(case, function, "conv_convert", **context)
    if case["vendor"]:
        snippet = fill("conv_vendor", flags=_flags(machine), **context)
        yield Candidate(f"Turn {library} off for {function} only", snippet)
    yield from _vendor_off(case, machine)
    if machine.kind != "cpu":
        snippet = fill("conv_convert", layout="", dtype="float32", cpu=True, **context)
        yield Candidate(f"Run {function} on the CPU", snippet, last_resort=True)


def _eig(case: Case, machine: Machine) -> Iterator[Candidate]:
    def solved(change: str, last_resort: bool = False, **how: Any) -> Candidate:
        unchanged = dict.fromkeys(("library", "cpu", "double", "contiguous", "finite", "vectors"), False)
        return Candidate(change, fill("eig", op=case.op, **{**unchanged, **how}), last_resort=last_resort)

    name, on_gpu = f"linalg.{case.op}", machine.kind != "cpu" and case["via"] == "device"
    if case["values"] == "nan" or case.get("data"):
        yield solved(f"Make {name} raise a clean error on a NaN or an infinity", finite=True)
    titles = {"cusolver": "hipSOLVER" if machine.kind == "rocm" else "cuSOLVER", "magma": "MAGMA"}
    for library, title in titles.items():
        if on_gpu and library != case["library"] and (library != "magma" or machine.magma):
            yield solved(f"Prefer {title} for {name} only", library=library)
    if case["layout"] != "contiguous" or case.get("strides"):
        yield solved(f"Give {name} a contiguous matrix", contiguous=True)
    if "vals" in case.op:
        yield solved(f"Take the eigenvalues from {name.replace('vals', '')}", vectors=True)
    if on_gpu:
        yield solved(f"Run {name} on the CPU and copy the result back", cpu=True)
    if case["dtype"] in ("float32", "complex64"):
        yield solved(f"Run {name} in double precision", double=True)
        if on_gpu:
            yield solved(f"Run {name} on the CPU in double precision", True, cpu=True, double=True)


_FAMILIES = {
    "batchnorm": _batchnorm,
    "batchnorm_stats": _batchnorm_stats,
    "conv": _conv,
    **dict.fromkeys(("eig", "eigvals", "eigh", "eigvalsh"), _eig),
}


def setting(env: Env) -> Candidate:
    words = " and ".join(
        f"unset {name}" if value is None else f"set {name}={value}" for name, value in env.items()
    )
    return Candidate(words[0].upper() + words[1:], "import os\n" + assignments(env), env)


def _switches(case: Case, machine: Machine) -> Iterator[Env]:
    """The listed variables that steer this operator's choice of kernel."""
    for name, known in variables().items():
        steers = name in operator(case.op).variables or (known.ops and known.kind != "text")
        if steers and known.read != "import" and not ignored(name, machine, case.op):
            # MIOpen's solvers are all allowed to begin with, so only 0 changes anything.
            yield from ({name: value} for value in (("0",) if known.kind == "miopen_flag" else known.choices))


def _variables(result: Result, machine: Machine) -> Iterator[Candidate]:
    case = result.case
    now = {**machine.env, **case.env}
    fixes = [fix for finding in diagnoses(result, machine) for fix in finding.fixes]
    undone: list[Env] = [
        {name: None} for name in now if name in case.env or not ignored(name, machine, case.op)
    ]
    for env in (*(fix.env for fix in fixes), *undone, *_switches(case, machine)):
        # Without its choice of GPU the user's program would run on another one, which proves nothing.
        moves = env in undone and any(name.endswith("VISIBLE_DEVICES") for name in env)
        changed = any(now.get(name) != value for name, value in env.items())
        if changed and not moves and not dangerous(env, machine):
            yield setting(env)


def read_at_import(env: Env) -> bool:
    return any((known := lookup(name)) and known.read == "import" for name in env)


def candidates(result: Result, machine: Machine) -> list[Candidate]:
    """Variables change no code, so they lead. A change to one operator comes before one to all of them."""
    family = _FAMILIES.get(result.case.op)
    found = [*_variables(result, machine), *(family(result.case, machine) if family else ())]
    if machine.kind == "cpu" and machine.threads > 1:
        found.append(Candidate("Use one thread", "torch.set_num_threads(1)\n", last_resort=True))
    unique = {candidate.snippet: candidate for candidate in found}
    return sorted(unique.values(), key=lambda candidate: candidate.last_resort)
